"""Copies a FLAN-T5 model from Hugging Face into keras-hub, which has no converter for it."""

import json
import pathlib

import huggingface_hub
import keras
import keras_hub
import numpy as np
import safetensors
import tokenizers


@keras.saving.register_keras_serializable("examples")
def approximate_gelu(x: keras.KerasTensor) -> keras.KerasTensor:
    return keras.activations.gelu(x, approximate=True)


def _matrices(backbone: keras.Model) -> dict[str, keras.Variable]:
    """By their names in the checkpoint, where each is transposed."""
    found = {"lm_head": backbone.token_embedding.reverse_embeddings}
    for side in ("encoder", "decoder"):
        found[f"{side}.final_layer_norm"] = getattr(backbone, f"{side}_layer_norm").weight
        for index, block in enumerate(getattr(backbone, f"{side}_transformer_layers")):
            kinds = {"self": "SelfAttention"} | (
                {"cross": "EncDecAttention"} if block.is_decoder else {}
            )
            for place, (ours, theirs) in enumerate(kinds.items()):
                prefix = f"{side}.block.{index}.layer.{place}"
                norm = getattr(block, f"{ours}_attention_layer_norm")
                found[f"{prefix}.layer_norm"] = norm.weight
                for part in ("query", "key", "value", "output"):
                    dense = getattr(getattr(block, f"{ours}_attention"), f"{part}_projector")
                    found[f"{prefix}.{theirs}.{part[0]}"] = dense.kernel
            prefix = f"{side}.block.{index}.layer.{len(kinds)}"
            found[f"{prefix}.layer_norm"] = block.layer_norm.weight
            found[f"{prefix}.DenseReluDense.wi_0"] = block.input_projector.kernel
            found[f"{prefix}.DenseReluDense.wi_1"] = block.gate_projector.kernel
            found[f"{prefix}.DenseReluDense.wo"] = block.output_projector.kernel
    return found


def _tables(backbone: keras.Model) -> dict[str, keras.Variable]:
    found = {"shared": backbone.token_embedding.embeddings}
    for side in ("encoder", "decoder"):
        attention = getattr(backbone, f"{side}_transformer_layers")[0].self_attention
        name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
        found[name] = attention.relative_attention_bias
    return found


def load(name: str = "google/flan-t5-small", blocks: int | None = None) -> keras.Model:
    """Under the global dtype policy. `blocks` keeps only the first few of each side."""
    config = json.loads(
        pathlib.Path(huggingface_hub.hf_hub_download(name, "config.json")).read_text()
    )
    backbone = keras_hub.models.T5Backbone(
        config["vocab_size"],
        num_layers=blocks or config["num_layers"],
        num_heads=config["num_heads"],
        hidden_dim=config["d_model"],
        intermediate_dim=config["d_ff"],
        key_value_dim=config["d_kv"],
        activation=approximate_gelu,
        tie_embedding_weights=False,
    )
    matrices, tables = _matrices(backbone), _tables(backbone)
    assert len(matrices) + len(tables) == len(backbone.weights)
    path = huggingface_hub.hf_hub_download(name, "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        for key, weight in (matrices | tables).items():
            values = file.get_tensor(f"{key}.weight")
            weight.assign(values.T if key in matrices else values)
    return keras_hub.models.T5Seq2SeqLM(backbone, preprocessor=None)


def tokenizer(name: str = "google/flan-t5-small") -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json"))


def examples(
    prompts: list[str], answers: list[str], length: int
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Inputs, targets, and weights that leave out the padding."""
    encoder = tokenizer()
    encoder.enable_truncation(length)
    encoder.enable_padding(length=length)
    given, wanted = (
        np.array([each.ids for each in encoder.encode_batch(texts)], "int32")
        for texts in (prompts, answers)
    )
    x = {
        "encoder_token_ids": given,
        "encoder_padding_mask": np.int32(given > 0),
        "decoder_token_ids": np.pad(wanted[:, :-1], [(0, 0), (1, 0)]),  # It starts from padding.
        "decoder_padding_mask": np.int32(wanted > 0),
    }
    return x, wanted, np.float32(wanted > 0)
