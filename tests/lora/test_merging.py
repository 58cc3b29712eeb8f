"""`merge_lora`."""

import json
import subprocess
import sys
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers

import mixedgrad as mg
from tests.lora.adapted import (
    LAYERS,
    QUANTIZED,
    adapt,
    factors,
    frozen,
    in_float64,
    quantize,
    share,
)
from tests.support import array, assert_close, normal, relative_error, values
from tests.training.models import assert_same

pytestmark = pytest.mark.core


def assert_plain(model):
    assert not factors(model)
    assert all(each.dtype.startswith(("float", "bfloat")) for each in model.weights)
    assert "fit" not in vars(model)


@pytest.mark.parametrize("name", LAYERS)
def test_a_small_update_is_kept_in_float32_and_the_model_stays_as_it_is(name):
    model, x = frozen(name, "bfloat16")
    exact = in_float64(name, mg.attach(adapt(model, 1e-4)))
    before = values(model.weights)
    merged = mg.merge_lora(model)
    assert_plain(merged)
    assert merged.layers[0].dtype_policy.name == "float32"
    assert_close(merged(x), exact(x), 1e-5, 3e-6)
    assert_same(values(model.weights), before)
    assert keras.config.dtype_policy().name == "bfloat16"


@pytest.mark.quick
@pytest.mark.parametrize("policy", ["bfloat16", "mixed_float16", "float32"])
def test_a_large_update_keeps_the_policy(policy):
    model, x = frozen("heads", policy)
    merged = mg.merge_lora(mg.attach(adapt(model, 0.1)))
    assert merged.layers[0].dtype_policy.name == policy
    assert relative_error(merged(x), model(x)) < 0.01


def test_a_dtype_that_is_asked_for_is_taken():
    model, x = frozen("dense", "mixed_bfloat16")
    before = array(model(x))
    change = array(in_float64("dense", adapt(model, 1e-4))(x)) - before
    merged = mg.merge_lora(model, dtype="bfloat16")
    assert [each.dtype for each in merged.weights] == ["bfloat16"] * 2
    assert share(array(merged(x)) - before, change) < 0.9


@pytest.mark.parametrize("policy", ["float32", "bfloat16"])
def test_so_is_a_mixed_policy(policy):
    model, x = frozen("heads", policy)
    merged = mg.merge_lora(adapt(model, 0.1), dtype="mixed_float16")
    assert merged.layers[0].dtype_policy.name == "mixed_float16"
    assert relative_error(merged(x), model(x)) < 0.01


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize("quantized", ["int8", "int8 weights", "int4", "int4 by channel"])
def test_quantized_weights_are_dequantized(name, quantized):
    model, x = frozen(name, "float32", quantized)
    merged = mg.merge_lora(adapt(model, 0.01))
    assert_plain(merged)
    # Only int8 also rounds the inputs, which the merged layer has no need to.
    assert relative_error(merged(x), model(x)) < (0.01 if quantized == "int8" else 1e-5)


def squared(x):
    return x * x


class Tagger(keras.Model):
    head_dtype = None

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.words, self.table = layers.StringLookup(), layers.Embedding(9, 8)
        self.norm = layers.BatchNormalization()
        self.head = layers.Dense(3, squared, dtype=self.head_dtype)

    def build(self, shape):
        self.table.build(shape)
        for each in (self.norm, self.head):
            each.build((*shape, 8))

    def call(self, x):
        return self.head(self.norm(self.table(self.words(x))))


class HalfTagger(Tagger):
    head_dtype = "mixed_bfloat16"


def tagger(cls=Tagger):
    model, x = cls(), keras.ops.convert_to_tensor([["to", "be", "or"]])
    model.words.adapt(x)
    model(x)
    model.head.enable_lora(2)
    for seed, each in enumerate(model.weights):
        each.assign(abs(normal(*each.shape, seed=seed)) * (1e-4 if "_b" in each.name else 1))
    return model, x


def test_a_subclass_keeps_its_vocabulary_its_statistics_and_its_other_quantized_layers():
    model, x = tagger()
    model.table.quantize("int8")
    assert_close(mg.merge_lora(model)(x), model(x))


@pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="This Keras has none.")
@pytest.mark.parametrize("quantized", ["int8 weights", "int4", "int4 by channel"])
def test_an_untied_head_is_dequantized_too(quantized):
    ids, table = keras.Input((3,), dtype="int32"), layers.ReversibleEmbedding(9, 16, False)
    dense = layers.Dense(16)
    model, x = keras.Model(ids, table(dense(table(ids)), reverse=True)), np.array([[1, 5, 8]])
    quantize(model, quantized)
    dense.enable_lora(2)
    assert_close(mg.merge_lora(model)(x), model(x))


def test_a_layer_that_needs_float32_gets_it():
    keras.config.set_dtype_policy("mixed_float16")
    dense = layers.Dense(2)
    model = keras.Sequential(
        [keras.Input((2,), dtype="float32"), layers.Normalization(None, 1e4, 1), dense]
    )
    dense.enable_lora(1, b_initializer="ones")
    x = np.array([[10001.0, 9998.5]])
    assert relative_error(mg.merge_lora(mg.attach(model))(x), model(x)) < 0.01


@pytest.mark.slow
def test_stock_keras_loads_it(tmp_path):
    model, x = frozen("heads", "mixed_bfloat16", "int8")
    mg.merge_lora(mg.attach(adapt(model, 0.01))).save(tmp_path / "merged.keras")
    np.save(tmp_path / "x.npy", x)
    code = (
        "import sys, keras, numpy as np; model = keras.saving.load_model('merged.keras'); "
        "np.save('y.npy', keras.ops.cast(model(np.load('x.npy')), 'float32')); "
        "assert 'mixedgrad' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert relative_error(np.load(tmp_path / "y.npy"), model(x)) < 0.02


@pytest.mark.parametrize("policy", ["bfloat16", "mixed_bfloat16"])
@pytest.mark.parametrize("size", [1e-4, 0.1], ids=["small", "large"])
def test_a_file_is_hidden_from_stock_keras_only_if_it_would_lose_the_update(tmp_path, policy, size):
    model, x = frozen("dense", policy)
    mg.attach(adapt(model, size)).save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    with zipfile.ZipFile(tmp_path / "model.keras") as file:
        is_hidden = json.loads(file.read("config.json"))["class_name"] != "Sequential"
    with h5py.File(tmp_path / "model.weights.h5") as file:
        assert ("0" not in file["layers/dense/vars"]) == is_hidden == (size < 0.1)
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), model(x), 0, 0)
    (bare := frozen("dense", policy)[0]).load_weights(tmp_path / "model.weights.h5")
    assert relative_error(bare(x), model(x)) <= 0.01 * (not is_hidden)


def test_what_cannot_be_merged_is_refused():
    model, _ = frozen("dense", "float32")
    with pytest.raises(ValueError, match=r"with adapters.*enable_lora"):
        mg.merge_lora(model)
    with pytest.raises(ValueError, match=r"dtype.*int8"):
        mg.merge_lora(adapt(model, 0.1), dtype="int8")
    with pytest.raises(ValueError, match=r"in float32. Received: mixed_bfloat16"):
        mg.merge_lora(tagger(HalfTagger)[0])
