"""A saved model is the trained model, by every route. The unbroken run is the reference."""

import copy
import json
import pathlib
import pickle
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.support import array, assert_close, normal, values, with_int4
from tests.training import steps
from tests.training.models import assert_same, attached, compiled, fit, poisoned, skipping
from tests.training.resuming.runs import DATA, everything, tuned

FIXTURES = pathlib.Path(__file__).parents[1] / "training/saved"
X = DATA[0][0]


def by_a_file(name, **options):
    def route(model, make, folder):
        keras.saving.save_model(model, folder / name, **options)
        return keras.saving.load_model(folder / name)

    return route


def by_weights(name, **options):
    def route(model, make, folder):
        (model.save if name.endswith(".keras") else model.save_weights)(folder / name, **options)
        (other := make()).load_weights(folder / name)
        return other

    return route


def by_a_checkpoint(model, make, folder):
    checkpoint = lambda each: tf.train.Checkpoint(model=each, optimizer=each.optimizer)
    checkpoint(other := make()).read(checkpoint(model).write(folder / "run")).expect_partial()
    return other


def by_a_state_tree(model, make, folder):
    (other := make()).set_state_tree(model.get_state_tree("numpy_array"))
    return other


ROUTES = {
    ".keras": by_a_file("model.keras"),
    "a folder": by_a_file("model", zipped=False),
    "pickle": lambda model, *_: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, *_: copy.deepcopy(model),
    ".weights.h5": by_weights("model.weights.h5"),
    ".keras as weights": by_weights("model.keras"),
    "shards": by_weights("model.weights.json", max_shard_size=2e-5),
    "a checkpoint": by_a_checkpoint,
    "a state tree": by_a_state_tree,
}


def excluding(model, **options):
    """AdamW in the middle of an accumulation, which leaves out one weight and one name."""
    optimizer = keras.optimizers.AdamW(0.01, 0.5, gradient_accumulation_steps=3)
    optimizer.exclude_from_weight_decay([model.get_layer("logits").kernel], ["bias"])
    return compiled(model, optimizer, **options)


def assert_trains_on_alike(model, other, data=DATA):
    assert_same([other(X)], [model(X)])
    assert fit(other, data) == fit(model, data)
    assert_same(everything(other), everything(model))


RUNS = [
    {"policy": "float32"},
    {"policy": "mixed_bfloat16", "quantized": "int8"},
    {"policy": "bfloat16"},
]


@pytest.mark.core
@pytest.mark.parametrize(
    ("route", "options"),
    [(name, RUNS[index % 3]) for index, name in enumerate(ROUTES)]
    + [(name, RUNS[index]) for name in (".keras", ".weights.h5") for index in (0, 1, 2)][1:4],
    ids=str,
)
def test_it_trains_on_as_the_unbroken_run(tmp_path, route, options):
    make = lambda: excluding(tuned(**options), run_eagerly=True)
    fit(model := make(), [*DATA, *DATA[:1], (X[:5].repeat(4, 0)[:16], DATA[0][1])])
    other = ROUTES[route](model, make, tmp_path)
    assert_trains_on_alike(model, other)


@pytest.mark.quick
@with_int4
def test_int4_with_lora_under_xla_comes_back_attached_with_its_options(tmp_path):
    model = mg.attach(tuned("mixed_bfloat16", quantized="int4"), kernels="emulated")
    fit(compiled(model, jit_compile=True), DATA)
    other = ROUTES[".keras"](model, None, tmp_path)
    with skipping():
        assert fit(other, [poisoned(DATA[0], np.nan)])["skipped_steps"] == [1]
    other.optimizer.skipped_steps.assign(0)
    assert_trains_on_alike(model, other)


def adapted(mode, size):
    """Its weights are about 0.1, and B has the given size."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((256,)), layer := layers.Dense(256, use_bias=False)])
    layer.kernel.assign(tf.cast(normal(256, 256, dtype="bfloat16"), "float32") / 8)
    if mode:
        layer.quantize(mode)
    if size:
        layer.enable_lora(8)
        layer.lora_kernel_b.assign(size * normal(8, 256, seed=1))
    return model


@with_int4
def test_adapters_on_int4_reach_a_model_that_has_none_and_no_other_lora(tmp_path):
    model, x = mg.attach(adapted("int4", 0.01)), normal(64, 256)
    model.save_weights(path := tmp_path / "model.weights.h5")
    (bare := adapted("int4", 0)).load_weights(path)
    assert_same([bare(x)], [model(x)])
    other = adapted("int4", 0)
    other.layers[0].enable_lora(8, 2)
    before = values(other.weights)
    with pytest.raises(ValueError, match=r"can't be merged.*'lora_alpha': 2"):
        other.load_weights(path)
    assert_same(values(other.weights), before)


def test_a_merged_kernel_keeps_adapters_that_bfloat16_would_round_away(tmp_path):
    keras.config.set_dtype_policy("mixed_bfloat16")
    mg.attach(model := adapted(None, 1e-5)).save_weights(tmp_path / "model.weights.h5")
    keras.config.set_dtype_policy("float32")
    (plain := adapted(None, 0)).load_weights(tmp_path / "model.weights.h5")
    start, (a, b) = adapted(None, 0).layers[0].kernel, values(model.trainable_weights)
    assert_close(array(plain.layers[0].kernel) - array(start), a @ b, 0, 3e-8)


@pytest.mark.slow
def test_stock_keras_loads_what_it_can_load_rightly_and_nothing_else(tmp_path):
    models = {"plain": tuned("float32"), "quantized": tuned("float32", quantized="int8")}
    for name, model in models.items():
        fit(compiled(model, run_eagerly=True), DATA)
        model.save(tmp_path / f"{name}.keras")
        model.save_weights(tmp_path / f"{name}.weights.h5")
    np.save(tmp_path / "x.npy", X)
    script = """
import sys, keras, numpy, pytest
model = keras.saving.load_model("plain.keras")
assert "mixedgrad" not in sys.modules and model.optimizer.iterations.numpy() == 2
numpy.save("y.npy", model(numpy.load("x.npy")))
pytest.raises(TypeError, keras.saving.load_model, "quantized.keras").match("ImportMixedgradFirst")
model.get_layer("adapted").quantize("int8")
pytest.raises(ValueError, model.load_weights, "quantized.weights.h5").match("adapted")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=200)
    assert_close(np.load(tmp_path / "y.npy"), models["plain"](X), atol=1e-5)


def test_a_model_that_mixedgrad_has_not_touched_is_saved_as_ever(tmp_path):
    adapted("int8", 0.01).save(tmp_path / "model.keras")
    assert b"mixedgrad" not in (tmp_path / "model.keras").read_bytes()


@pytest.mark.core
@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_sublayers_come_back_adapted_and_frozen(tmp_path, name):
    """No config says what was done to the parts of an attention layer."""
    x, attention = keras.Input((4, 16)), layers.MultiHeadAttention(2, 4, dropout=0.25, seed=1)
    model = keras.Model(x, layers.Dense(10)(layers.Flatten()(attention(x, x))))
    attention.trainable = False
    attention.query_dense.trainable = True
    attention.query_dense.enable_lora(2, 16)
    if name == "model.keras":
        attention.key_dense.quantize("int8")
    mg.attach(model).compile(keras.optimizers.SGD(0.1), keras.losses.MeanSquaredError())
    batch, model.run_eagerly = (X.reshape(16, 4, 16), X[:, :10]), True
    fit(model, [batch])
    other = by_a_file(name)(model, None, tmp_path)
    other.run_eagerly = True
    assert fit(other, [batch] * 2) == fit(model, [batch] * 2)
    assert_same(values(other.variables), values(model.variables))


@pytest.mark.parametrize("route", [".keras", ".weights.h5"])
def test_a_gans_optimizers_and_seeds(tmp_path, route):
    make = lambda: mg.attach(steps.built(steps.GAN, "mixed_float16", run_eagerly=True))
    fit(model := make(), DATA)
    with keras.saving.custom_object_scope(
        {"GAN": type("GAN", (steps.GAN,), {"from_config": classmethod(lambda cls, _: cls())})}
    ):
        other = ROUTES[route](model, make, tmp_path)
    assert fit(other, DATA) == fit(model, DATA)
    assert_same(steps.everything(other), steps.everything(model))


@pytest.mark.parametrize("route", [".keras", ".weights.h5"])
def test_a_stateful_layer_predicts_from_where_it_was(tmp_path, route):
    lstm = lambda: [keras.Input((2, 1), 1), layers.LSTM(3, stateful=True)]
    make, x = lambda: mg.attach(keras.Sequential(lstm())), tf.ones([1, 2, 1])
    first = (model := make())(x)
    other = ROUTES[route](model, make, tmp_path)
    assert_same([second := other(x)], [model(x)])
    assert np.abs(second - first).max() > 1e-3


@pytest.mark.parametrize("route", ["state", "weights", "checkpoint"])
def test_statistics_that_are_loaded_after_an_evaluation_take_effect(tmp_path, route):
    make = lambda: mg.attach(keras.Sequential([keras.Input((1,)), layers.Normalization()]))
    model, other, x = make(), make(), np.array([[1.0], [3.0]])
    model.layers[0].adapt(x)
    other.compile(None, "mae")
    assert other.evaluate(x, x - 2, verbose=0) == 2
    if route == "state":
        mg.save_state(model, tmp_path / "run")
        mg.load_state(other, tmp_path / "run")
    elif route == "weights":
        by_weights("model.weights.h5")(model, lambda: other, tmp_path)
    else:
        tf.train.Checkpoint(other).read(tf.train.Checkpoint(model).write(tmp_path / "run"))
    assert other.evaluate(x, x - 2, verbose=0) == 0


def test_a_new_stage_keeps_its_own_rate(tmp_path):
    make = lambda rate: compiled(tuned("float32"), keras.optimizers.Adam(rate), run_eagerly=True)
    fit(model := make(0.01), DATA)
    with pytest.warns(UserWarning, match="Skipping variable loading for optimizer"):
        other = ROUTES[".weights.h5"](model, lambda: make(0.5), tmp_path)
    assert (other.optimizer.learning_rate.numpy(), other.optimizer.iterations.numpy()) == (0.5, 0)


def test_momentum_is_not_loaded_as_an_average(tmp_path):
    make = lambda **given: tuned(optimizer=keras.optimizers.SGD(**given))
    (model := make(momentum=0.9)).optimizer.build(model.trainable_weights)
    with pytest.warns(UserWarning, match=r"wasn't loaded.*SGD\(momentum\).*SGD\(use_ema\)"):
        ROUTES[".weights.h5"](model, lambda: make(use_ema=True), tmp_path)


def test_a_layer_that_is_frozen_after_training_keeps_the_optimizers_state(tmp_path):
    fit(model := compiled(attached("bfloat16"), run_eagerly=True), DATA)
    model.get_layer("hidden").trainable = False
    assert_trains_on_alike(model, ROUTES[".keras"](model, None, tmp_path))


def test_adapters_learn_after_a_file_without_any_was_loaded(tmp_path):
    tuned("float32", lora=False).save_weights(tmp_path / "pretrained.weights.h5")
    model = compiled(tuned("float32"), run_eagerly=True)
    model.load_weights(tmp_path / "pretrained.weights.h5")
    fit(model, DATA)
    assert np.any(model.get_layer("adapted").lora_kernel_b.numpy())


def test_a_stock_checkpoint_matches_an_attached_model_whole(tmp_path):
    make = lambda: keras.Sequential([keras.Input((1,)), layers.Dense(1), layers.Dropout(0.5)])
    path = tf.train.Checkpoint(model := make()).write(tmp_path / "run")
    tf.train.Checkpoint(other := mg.attach(make())).read(path).assert_consumed()
    assert_same(other.get_weights(), model.get_weights())


def test_a_save_that_fails_leaves_the_last_good_file(tmp_path):
    (model := tuned()).save(path := tmp_path / "model.keras")
    before = path.read_bytes()
    model.get_layer("logits").save_own_variables = lambda store: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_a_newer_format_is_refused(tmp_path):
    tuned().save(tmp_path / "model.keras")
    with (
        zipfile.ZipFile(tmp_path / "model.keras") as old,
        zipfile.ZipFile(tmp_path / "new.keras", "w") as new,
    ):
        config = json.loads(old.read("config.json"))
        config["mixedgrad_recipe"]["format_version"] = 2
        new.writestr("config.json", json.dumps(config))
    with pytest.raises(ValueError, match=r"Received: format 2\. Upgrade"):
        keras.saving.load_model(tmp_path / "new.keras")


@pytest.mark.core
@pytest.mark.parametrize("name", ["recipe1.keras", "recipe1.weights.h5"])
def test_files_with_the_first_recipe_open_whole(name):
    """Written with Keras 3.10. Never regenerate them: add new ones beside them."""
    if name.endswith(".keras"):
        model = keras.saving.load_model(FIXTURES / name)
    else:
        (model := tuned(quantized="int8")).load_weights(FIXTURES / name)
        model.optimizer.build(model.trainable_weights)
    assert_same(everything(model), np.load(FIXTURES / "recipe1.npz").values())


@pytest.mark.cells
@pytest.mark.parametrize("as_weights", [False, True], ids=["load_model", "load_weights"])
@pytest.mark.parametrize(
    "options",
    [
        {"policy": "bfloat16"},
        {"lora": False, "policy": "mixed_float16", "quantized": "float8"},
        {"quantized": "int8"},
    ],
    ids=["master weights", "float8", "LoRA on int8"],
)
def test_orbax(tmp_path, options, as_weights):
    is_eager = options.get("quantized") != "float8"  # Which Keras can train only in a graph.
    make = lambda: compiled(tuned(**options), run_eagerly=is_eager)
    callback = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    fit(model := make(), DATA, callbacks=[callback])
    if as_weights:
        (other := make()).load_weights(str(tmp_path))
    else:
        other = keras.saving.load_model(str(tmp_path))
    assert_trains_on_alike(model, other)


class WithoutDtypes(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.stack = [keras.layers.Dense(3), keras.layers.Dense(3, dtype="float32")]

    def call(self, x):
        return self.stack[1](self.stack[0](x))


@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
def test_layers_that_took_the_global_policy_come_back_in_it(tmp_path, policy):
    keras.config.set_dtype_policy(policy)
    model, x = mg.attach(WithoutDtypes()), np.linspace(0, 1, 8).reshape(2, 4)
    expected = model(x)
    model.save(tmp_path / "model.keras")
    keras.config.set_dtype_policy("float32")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"WithoutDtypes": WithoutDtypes})
    assert [each.dtype_policy.name for each in loaded.stack] == [policy, "float32"]
    assert keras.config.dtype_policy().name == "float32"
    np.testing.assert_array_equal(loaded(x), expected)
