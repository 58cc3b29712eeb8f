"""One step of small keras-hub backbones under XLA, against the stock tape."""

import keras
import numpy as np
import pytest

from tests.memory.reading import largest, loops_in
from tests.training.one_step import LIMITS, gradients_of_one_step, worst_error

pytestmark = [pytest.mark.finetune, pytest.mark.filterwarnings("ignore")]

TEXT = {"vocabulary_size": 16, "num_layers": 1, "hidden_dim": 16, "intermediate_dim": 32}
HEADS = TEXT | {"num_heads": 2}
GROUPED = TEXT | {"num_query_heads": 4, "num_key_value_heads": 2}
IMAGE = {"image_shape": (16, 16, 3)}
FAMILIES = {
    "Bert": HEADS,
    "Bloom": HEADS,
    "DistilBert": HEADS,
    "Gemma": GROUPED | {"head_dim": 4},
    "GPT2": HEADS,
    "Llama": GROUPED,
    "Bart": HEADS,
    "T5": HEADS,
    "DenseNet": IMAGE | {"stackwise_num_repeats": [1], "growth_rate": 4},
    "ResNet": IMAGE
    | {
        "input_conv_filters": [64],
        "input_conv_kernel_sizes": [3],
        "stackwise_num_filters": [64],
        "stackwise_num_blocks": [1],
        "stackwise_num_strides": [1],
        "block_type": "basic_block",
    },
    "ViT": IMAGE
    | {"patch_size": 8, "num_layers": 1, "num_heads": 2, "hidden_dim": 16, "mlp_dim": 32},
}
# Each family takes one policy, to keep this short. keras-hub's T5 gives NaN in float16, and in
# DenseNet XLA settles max pooling's float16 ties differently in the two programs.
IN_BFLOAT16 = {"Bert", "DenseNet", "Gemma", "Llama", "T5"}
RECOMPUTED = {"GPT2", "Llama", "ResNet", "T5"}


def batch_for(spec, length=8):
    random = np.random.default_rng(0)
    if len(spec.shape) == 4:
        return random.normal(size=(4, *spec.shape[1:])).astype("float32")
    if "mask" in spec.name:
        return (np.arange(length) < length - np.array([[0], [0], [2], [5]])).astype(spec.dtype)
    return random.integers(0, 2 if "segment" in spec.name else 16, (4, length)).astype(spec.dtype)


def model_of(family, **changes):
    import keras_hub

    policy = "mixed_bfloat16" if family in IN_BFLOAT16 else "mixed_float16"
    keras.config.set_dtype_policy(policy)
    backbone = getattr(keras_hub.models, f"{family}Backbone")(**FAMILIES[family] | changes)
    results = [keras.layers.Flatten()(each) for each in keras.tree.flatten(backbone.output)]
    return keras.Model(backbone.input, keras.ops.concatenate(results, 1)), policy


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_matches_stock(family):
    model, policy = model_of(family)
    x = keras.tree.map_structure(batch_for, model.input)
    share = 0.3 if family in RECOMPUTED else 1
    stock, ours = gradients_of_one_step(model, x, activation_memory=share)
    assert worst_error(model.trainable_weights, stock, ours) < LIMITS[policy]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_in_tiles_matches_stock(planned, family):
    """Attention scores are the largest tensors, but in the two convolutional networks."""
    model, policy = model_of(family, **({"patch_size": 1} if family == "ViT" else {}))
    x = keras.tree.map_structure(lambda spec: batch_for(spec, 257), model.input)
    stock, ours = gradients_of_one_step(model, x, memory_budget=1000)
    assert worst_error(model.trainable_weights, stock, ours) < LIMITS[policy]
    if family not in ("DenseNet", "ResNet"):
        assert loops_in(planned[-1]) > 0
        assert largest(planned[-1]) <= 4 * 257**2  # Those of all heads are at least twice that.
