"""One step of small keras-hub backbones under XLA, against the stock tape in float32."""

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
    "T5": HEADS | {"activation": "gelu"},  # Rounding flips a few ReLUs, which is no error.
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
# Each family takes one policy, to keep this short. keras-hub's T5 gives NaN in float16.
IN_BFLOAT16 = {"Bert", "Gemma", "Llama", "T5"}
RECOMPUTED = {"GPT2", "Llama", "ResNet", "T5"}


def batch_for(spec, length=8):
    random = np.random.default_rng(0)
    if len(spec.shape) == 4:
        return random.normal(size=(4, *spec.shape[1:])).astype("float32")
    if "mask" in spec.name:
        return (np.arange(length) < length - np.array([[0], [0], [2], [5]])).astype(spec.dtype)
    return random.integers(0, 2 if "segment" in spec.name else 16, (4, length)).astype(spec.dtype)


def error_of(family, length=8, changes=(), **options):
    """As a share of the limit."""
    import keras_hub

    def build(_):
        backbone = getattr(keras_hub.models, f"{family}Backbone")(
            **FAMILIES[family] | dict(changes)
        )
        results = [keras.layers.Flatten()(each) for each in keras.tree.flatten(backbone.output)]
        return keras.Model(backbone.input, keras.ops.concatenate(results, 1))

    policy = "mixed_bfloat16" if family in IN_BFLOAT16 else "mixed_float16"
    model, *gradients = gradients_of_one_step(
        build, policy, lambda x: batch_for(x, length), **options
    )
    return worst_error(model.trainable_weights, *gradients) / LIMITS[policy]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_matches_float32(family):
    assert error_of(family, activation_memory=0.3 if family in RECOMPUTED else 1) < 1


@pytest.mark.parametrize("family", ["Bert", "Bloom", "Gemma", "Llama", "T5", "ResNet", "ViT"])
def test_a_step_in_tiles_matches_float32(planned, family):
    """One of each kind of attention. Its scores are the largest tensors, but in ResNet."""
    assert (
        error_of(family, 257, {"patch_size": 1} if family == "ViT" else {}, memory_budget=1000) < 1
    )
    if family != "ResNet":
        assert loops_in(planned[-1]) > 0
        assert largest(planned[-1]) <= 4 * 257**2  # Those of all heads are at least twice that.
