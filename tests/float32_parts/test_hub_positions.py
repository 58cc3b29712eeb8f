"""keras-hub's position layers, far along a sequence, against their own float32 results."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.float32_parts.test_accuracy import ROUNDING, attached, every_policy
from tests.support import array

pytestmark = [pytest.mark.finetune, pytest.mark.filterwarnings("ignore")]

X, HEADS = tf.ones([1, 3000, 16]), tf.ones([1, 3000, 2, 16])
FAR = tf.range(3000.0)[None] + 70_000
on = lambda *inputs, **options: lambda layer: layer(*inputs, **options)
# For each: the module, the arguments, and a call.
LAYERS = {
    "SinePositionEncoding": ("layers.modeling.sine_position_encoding", (), on(X)),
    "SinePositionEncoding, given": (
        "layers.modeling.sine_position_encoding",
        (),
        on(X, positions=FAR),
    ),
    "RotaryEmbedding": ("layers.modeling.rotary_embedding", (), on(X, start_index=70_000)),
    "RotaryEmbedding, given": ("layers.modeling.rotary_embedding", (), on(X, positions=FAR)),
    "AlibiBias": ("layers.modeling.alibi_bias", (), on(tf.zeros([1, 4, 1, 3000]))),
    "LlamaRotaryEmbedding": ("models.llama.llama_rotary_embedding", (), on(HEADS)),
    "Phi3SuScaledRotaryEmbedding": (
        "models.phi3.phi3_rotary_embedding",
        ([1] * 8, [2] * 8),
        on(HEADS),
    ),
    "SmolLM3RotaryEmbedding": ("models.smollm3.smollm3_layers", (32, 2, 3000, 1e4, 1.0), on(X)),
    "ESMRotaryEmbedding": ("models.esm.esm_attention", (), on(HEADS, HEADS)),
    "RoformrPositionalEmbedding": (
        "models.roformer_v2.roformer_v2_attention",
        (16,),
        on([HEADS] * 2),
    ),
    "MoonshineRotaryEmbedding": (
        *("models.moonshine.moonshine_layers", (16, 3000, 2**20, 0.5)),
        lambda layer: np.cos(array(layer(tf.range(3000)))) * 4 + 8,
    ),
    "TimestepEmbedding": ("models.flux.flux_maths", (), on(tf.constant([0.3, 0.999]), dim=16)),
    "SinusoidalPositionalEmbedding": ("models.video_prism.video_prism_layers", (16,), on(X)),
    "SAM3SinePositionEmbedding": ("models.sam3.sam3_layers", (8,), on(X, height=300, width=2)),
    "RandomFrequencyPositionalEmbeddings": (
        *("models.sam.sam_layers", (8, 1.0)),
        lambda layer: [
            layer.build(),
            layer.set_weights([np.full([2, 8], 3)]),
            layer.encode_image((300, 2)),
        ][-1],
    ),
    "DropPath": (
        *("models.swin_transformer.swin_transformer_layers", (0.001, 0)),
        on(tf.ones([20_000, 1]), training=True),
    ),
}


@every_policy
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_off_by_a_few_roundings_in_its_policys_dtype(name, policy):
    module, arguments, call = LAYERS[name]
    cls = getattr(importlib.import_module(f"keras_hub.src.{module}"), name.split(",")[0])
    exact, found = (
        keras.tree.flatten(call(attached(lambda: cls(*arguments), each)))
        for each in ("float32", policy)
    )
    for ours, theirs in zip(found, exact, strict=True):
        assert (
            np.abs(array(ours) - array(theirs)).max() < 3 * ROUNDING[policy] * np.abs(theirs).max()
        )
        assert not tf.is_tensor(ours) or ours.dtype == keras.DTypePolicy(policy).compute_dtype


def test_positions_stay_right_in_what_is_saved_and_exported(tmp_path):
    import keras_hub

    keras.config.set_dtype_policy("mixed_bfloat16")
    x = keras.Input((2048, 16))
    model = mg.attach(keras.Model(x, keras_hub.layers.SinePositionEncoding()(x)))
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    angles = np.arange(2048)[:, None] / 1e4 ** (np.arange(16) // 2 / 8)
    exact = np.where(np.arange(16) % 2, np.cos(angles), np.sin(angles))
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded, tf.saved_model.load(tmp_path / "exported").serve):
        assert np.abs(array(each(X[:, :2048])) - exact).max() < 2.0**-8
