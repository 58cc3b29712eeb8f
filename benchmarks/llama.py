"""A keras-hub Llama with random weights and LoRA, compiled for fine-tuning."""

import keras
import keras_hub
import tensorflow as tf

SMALL = {
    "vocabulary_size": 49152,
    "num_layers": 4,
    "hidden_dim": 576,
    "intermediate_dim": 1536,
    "num_query_heads": 9,
    "num_key_value_heads": 3,
}
BILLION = {
    "vocabulary_size": 128256,
    "num_layers": 16,
    "hidden_dim": 2048,
    "intermediate_dim": 8192,
    "num_query_heads": 32,
    "num_key_value_heads": 8,
}


def llama(sizes: dict[str, int], policy: str = "mixed_bfloat16") -> keras.Model:
    keras.config.set_dtype_policy(policy)
    backbone = keras_hub.models.LlamaBackbone(**sizes, tie_word_embeddings=True)
    backbone.enable_lora(8)
    model = keras_hub.models.LlamaCausalLM(backbone)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    accuracy = keras.metrics.SparseCategoricalAccuracy()
    model.compile(keras.optimizers.AdamW(), loss, weighted_metrics=[accuracy], jit_compile=True)
    return model


def specs(batch: int, length: int) -> tuple[object, ...]:
    """As keras-hub's preprocessor gives them."""
    ids, mask = (tf.TensorSpec([batch, length], dtype) for dtype in (tf.int32, tf.bool))
    return {"token_ids": ids, "padding_mask": mask}, ids, mask
