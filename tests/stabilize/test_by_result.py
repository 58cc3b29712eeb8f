"""`stabilize` and `diagnose` against a model that was built in float32."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.stabilize.cases import around, in_policy, names
from tests.support import KERAS, array, normal, relative_error, with_int4
from tests.training.layer_table import FLOAT32_ONLY, USES
from tests.training.one_step import weighted_mean

X = array(normal(64, 4)).astype("float32") * 1000 + 3000


def normalizing(given=False, spread=1000):
    norm = layers.Normalization(name="n", **{"mean": 3000, "variance": spread**2} if given else {})
    model = keras.Sequential([keras.Input((4,)), norm, layers.Dense(2)], name="m")
    if not given:
        norm.adapt((X - 3000) * spread / 1000 + 3000)
    model.compile("sgd", "mse")
    return model


@pytest.mark.core
@pytest.mark.parametrize("given", [False, True], ids=["adapted", "given"])
def test_a_variance_that_float16_cannot_hold(tmp_path, given):
    model, exact = (in_policy(p, lambda: normalizing(given)) for p in ("mixed_float16", "float32"))
    assert not np.any(model(X))
    report = mg.diagnose(model, X, np.ones((64, 2)))
    assert report.verdict == "safe after stabilize"
    assert report.trouble == "layer 'm/n' has a constant that is too large for float16"
    assert not np.any(model(X))
    assert mg.stabilize(model, X).layers == ["m/n"]
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras", compile=False)):
        assert relative_error(each.predict(X, verbose=0), exact(X)) < 0.005
    model.get_layer("n").dtype_policy = "mixed_bfloat16"
    assert relative_error(model(X), exact(X)) < 0.03


def test_rounding_that_ruins_the_result_within_the_range():
    x, build = (X - 3000) / 1000 + 3000, lambda: normalizing(spread=1)
    model, coarse, exact = (
        in_policy(policy, build) for policy in ("mixed_float16", "mixed_bfloat16", "float32")
    )
    assert names(mg.stabilize(model, x)) == ["n"]
    assert relative_error(model(x), exact(x)) < 0.005
    report = mg.diagnose(coarse, x, np.ones((64, 2)))
    assert (report.verdict, "changes the outputs" in report.reason) == ("not safe", True)


@pytest.mark.core
def test_a_constant_that_no_config_gives_again_gets_a_warning():
    class Shifted(layers.Layer):
        def build(self, shape):
            self.shift = tf.random.normal(shape[1:], dtype=self.compute_dtype)

        def call(self, x):
            return x + keras.ops.cast(self.shift, x.dtype)

    model = in_policy("mixed_float16", lambda: keras.Sequential([keras.Input((4,)), Shifted()]))
    with pytest.warns(UserWarning, match="keeps shift in half precision"):
        assert not mg.stabilize(model, X).layers


def test_random_numbers_are_no_error():
    seeded = around(lambda x: x + keras.random.normal(x.shape, dtype=x.dtype, seed=0))
    assert mg.stabilize(seeded, normal(4, 16)).error < 0.002
    with pytest.warns(UserWarning, match="differ from call to call"):
        plan = mg.stabilize(
            around(lambda x: tf.random.normal(x.shape, x, dtype=x.dtype)), normal(4, 16)
        )
    assert not plan.layers


@pytest.mark.core
@pytest.mark.each_once
@pytest.mark.parametrize("name", ["LSTM", "GRU", "SimpleRNN"])
@pytest.mark.parametrize("both_ways", [False, True])
def test_a_recurrent_layer_runs_in_a_graph_after_its_repair(name, both_ways):
    def build():
        layer = getattr(layers, name)(2, kernel_initializer=keras.initializers.Constant(100))
        stack = [layers.Bidirectional(layer) if both_ways else layer, layers.Dense(1)]
        return keras.Sequential([keras.Input((3, 2)), *stack])

    model, exact = (in_policy(policy, build) for policy in ("mixed_float16", "float32"))
    x = np.random.default_rng(0).uniform(-1500, 1500, (4, 3, 2))
    assert mg.stabilize(model, x).layers
    assert relative_error(model.predict(x, verbose=0), exact(x)) < 0.005
    mg.attach(model, kernels="emulated").compile("sgd", "mse", jit_compile=True)
    assert np.isfinite(model.train_on_batch(x, np.ones((4, 1))))


@pytest.mark.core
@pytest.mark.each_once
@pytest.mark.filterwarnings("ignore:The stock tape fails on this model")  # Before Keras 3.16.
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize(
    ("mode", "lora"),
    [("int8", True), pytest.param("int4", True, marks=with_int4), ("float8", False)],
)
@pytest.mark.parametrize("layer", ["Dense", "EinsumDense"])
def test_a_quantized_model_gets_a_report(layer, mode, lora, policy):
    if (mode, policy) == ("int8", "mixed_float16"):
        pytest.skip("Keras refuses this.")

    def build():
        make = {"Dense": layers.Dense, "EinsumDense": lambda n: layers.EinsumDense("ab,bc->ac", n)}
        return keras.Sequential(
            [keras.Input((16,)), make[layer](16), layers.ReLU(), make[layer](4)]
        )

    model = in_policy(policy, build)
    for each in model.layers[::2]:
        each.quantize(mode)
        if lora:
            each.enable_lora(2)
    model.compile("sgd", "mse")
    before = [each.numpy() for each in model.variables]
    report = mg.diagnose(model, normal(8, 16), np.ones((8, 4)))
    assert report.verdict == "safe"
    assert "kernel" in report.rows[0].path + report.rows[1].path
    np.testing.assert_equal([each.numpy() for each in model.variables], before)


@pytest.mark.core
def test_a_model_on_which_the_stock_tape_fails_gets_a_report():
    """Its rule returns float32 for a half input, as those of Keras 3.15's int8 layers do."""
    wide_rule = tf.custom_gradient(lambda x: (x, lambda dy: tf.cast(dy, "float32")))
    model = in_policy(
        "mixed_bfloat16",
        lambda: keras.Sequential(
            [keras.Input((2,)), layers.Dense(2), layers.Lambda(lambda x: wide_rule(x) + x)]
        ),
    )
    model.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="The stock tape fails on this model"):
        report = mg.diagnose(model, normal(4, 2), np.ones((4, 2)))
    assert (report.verdict, np.isnan(report.rows[0].stock_error)) == ("safe", True)
    assert "nan" in str(report).lower()


class Holder(keras.Model):
    """One built-in layer, behind weights so that there is a gradient to judge."""

    def __init__(self, use):
        super().__init__(name="holder")
        self.listed, self.layer = use.listed, use.build()
        self.gains = [self.add_weight(shape, "ones") for shape in use.shapes]
        cells = getattr(self.layer, "__closure__", None) or ()
        self.inner = [c.cell_contents for c in cells if isinstance(c.cell_contents, keras.Layer)]

    def build(self, shape):
        self.built = True

    def call(self, inputs, training=None):
        inputs = [x * gain for x, gain in zip(inputs, self.gains, strict=True)]
        result = self.layer(inputs) if self.listed else self.layer(*inputs)
        return keras.ops.reshape(result, (2, -1))


@pytest.mark.cells
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # Keras 3.10's own 1 / epsilon.
@pytest.mark.parametrize("use", USES, ids=lambda use: use.name)
def test_every_built_in_layer(use):
    """Inputs of 1 leave it as it is. Those of 100,000 are past float16's end."""
    if "mixed_float16" in FLOAT32_ONLY.get(use.name, ()) or re.fullmatch(
        ".*(?<!GlobalMax)(?<!GlobalAverage)Pooling3D", use.name
    ):
        pytest.skip("Stock Keras can't run it in float16, or not on a CPU.")
    if use.name in ("AugMix", "RandAugment") and KERAS < (3, 11):
        pytest.skip("This Keras draws from Python's generator, so no two calls agree.")
    random = np.random.default_rng(0)
    x = [random.uniform(0.125, 1, (2, *shape)).astype("float32") for shape in use.shapes]

    def build():
        model = Holder(use)
        model(x)
        model.compile("sgd", weighted_mean)
        return model

    model, exact = (in_policy(policy, build) for policy in ("mixed_float16", "float32"))
    model.set_weights(exact.get_weights())
    # These have many layers, and all of their products would move.
    mostly_moved = ("Bidirectional", "GroupQueryAttention", "MultiHeadAttention")
    advice = "use bfloat16" if use.name in mostly_moved else "safe after stabilize"
    for size, verdict in ((1, "safe"), (1e5, advice)):
        given = [each * size for each in x]
        report = mg.diagnose(model, given, np.zeros(2))
        plan = mg.stabilize(model, given)
        assert (report.verdict, bool(plan.layers)) == (verdict, size > 1), str(report)
    in_a_graph = tf.function(lambda x: model(x, training=False), autograph=False)
    assert relative_error(in_a_graph(given), exact(given, training=False)) < 0.02
