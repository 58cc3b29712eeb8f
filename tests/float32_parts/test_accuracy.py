"""In an attached model, half precision rounds only activations. float32 is the reference."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.support import array, assert_close, relative_error
from tests.training.layer_table import IMAGE, SEQUENCE, USES, VOLUME

ROUNDING = {"mixed_float16": 2.0**-11, "mixed_bfloat16": 2.0**-8, "bfloat16": 2.0**-8}
every_policy = pytest.mark.parametrize("policy", ROUNDING)


class Holder(keras.Model):
    """An attached model around one layer, which the test calls directly."""

    def __init__(self, make, policy):
        super().__init__()
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(policy)
        self.layer = make()
        mg.attach(self)


def attached(make, policy):
    return Holder(make, policy).layer


def constant_model(policy, *more):
    keras.config.set_dtype_policy(policy)
    return mg.attach(keras.Sequential([layers.Dense(1, kernel_initializer="zeros"), *more]))


DROPOUTS = {
    "Dropout": lambda: layers.Dropout(0.001),
    "SpatialDropout1D": lambda: layers.SpatialDropout1D(0.001),
    "a cell's": lambda: layers.RNN(
        layers.SimpleRNNCell(2, None, False, "identity", "zeros", dropout=0.001)
    ),
}


@pytest.mark.quick
@every_policy
@pytest.mark.parametrize("name", DROPOUTS)
def test_a_small_rate_of_dropout_is_met(run, name, policy):
    layer, x = attached(DROPOUTS[name], policy), tf.ones([100_000, 1, 2])
    layer.build(x.shape)
    dropped = array(run(lambda x: layer(x, training=True), x)) == 0
    assert dropped.mean() == pytest.approx(0.001, abs=3e-4)


@pytest.mark.quick
@pytest.mark.parametrize(("policy", "jit_compile"), [("bfloat16", True), ("float16", False)])
def test_batch_norms_statistics_arrive(policy, jit_compile):
    keras.config.set_dtype_policy(policy)
    model = mg.attach(keras.Sequential([norm := layers.BatchNormalization()]), kernels="emulated")
    model.compile(
        keras.optimizers.SGD(0.0), "mse", jit_compile=jit_compile, steps_per_execution=500
    )
    x = np.tile([[8.0], [12]], [1000, 1])
    model.fit(x, x, 2, shuffle=False, verbose=0)
    assert (norm.moving_mean.dtype, *map(array, norm.weights[2:])) == (policy, 10, 4)
    norm.moving_mean.assign([20])
    model(x[:2], training=True)
    assert array(norm.moving_mean) == pytest.approx(19.9, abs=0.06)


@every_policy
@pytest.mark.parametrize("is_given", [False, True], ids=["adapted", "given"])
def test_normalization_subtracts_before_it_rounds(run, policy, is_given):
    x = np.array([[1023.875], [1024.125]], "float32")
    keras.config.set_dtype_policy(policy)
    norm = layers.Normalization(-1, *[1024.0, 2.0**-6][: 2 * is_given])
    model = keras.Sequential([norm])
    model.build(x.shape)
    if not is_given:
        norm.set_weights([np.full(1, 1024), np.full(1, 2.0**-6), np.array(2)])
    found = run(mg.attach(model), tf.constant(x))
    assert (found.dtype, found.numpy().tolist()) == (model.compute_dtype, [[-1], [1]])


@pytest.mark.quick
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_label_is_not_taken_for_its_neighbour(policy):
    keras.config.set_dtype_policy(policy)
    model = mg.attach(keras.Sequential([keras.Input((2050,)), layers.Identity()]))
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=True)
    x = np.eye(2050)[[2048]]
    scores = [model.evaluate(x, np.array([label]), verbose=0)[1] for label in (2048, 2049)]
    assert scores == [1, 0]


@pytest.mark.parametrize("loss", ["mse", keras.losses.MeanSquaredError()], ids=["name", "object"])
def test_a_float64_model_keeps_its_labels(loss):
    model = constant_model("float64")
    model.build((None, 1))
    model.compile(keras.optimizers.SGD(0.5), loss)
    model.fit(np.zeros([2, 1]), np.full([2, 1], 1 / 3), verbose=0)
    assert abs(array(model.weights[1]) - 1 / 3) < 1e-16
    assert keras.config.floatx() == "float32"


def test_indices_that_come_as_floats_stay_exact_or_are_refused():
    keras.config.set_dtype_policy("mixed_bfloat16")
    table, ids = layers.Embedding(1000, 4), np.array([[257.0, 999]], "float32")
    assert_close(mg.attach(keras.Sequential([table]))(ids), table(ids.astype(int)))

    class Subclassed(keras.Model):
        def call(self, x):
            return self.table(x)

    model = Subclassed()
    model.table = table
    with pytest.raises(ValueError, match=r"needs exact indices.*as integers"):
        mg.attach(model)(ids)


def test_layers_that_are_made_or_added_later_are_found():
    class Block(keras.Layer):
        def build(self, shape):
            self.dropout = layers.Dropout(0.001)

        def call(self, x):
            return self.dropout(x, training=True)

    model = constant_model("mixed_bfloat16")
    model.layers[0].bias_initializer = keras.initializers.Ones()
    model.add(Block())
    assert np.mean(array(model(tf.ones([100_000, 1]))) == 0) == pytest.approx(0.001, abs=3e-4)


def test_a_layer_keeps_its_config_and_follows_a_new_policy():
    layer = attached(lambda: layers.RandomContrast(0.5), "mixed_bfloat16")
    assert layer.get_config()["dtype"]["config"]["name"] == "mixed_bfloat16"
    found = layer({"images": tf.ones([1, 2, 2, 3]), "labels": tf.constant([[257.0]])})
    assert (found["images"].dtype, array(found["labels"])) == (tf.bfloat16, 257)
    layer.dtype_policy = "float32"
    assert layer(tf.ones([1, 2, 2, 3])).dtype == tf.float32


# Stock Keras can't run these on a CPU under these policies.
UNABLE = {
    "mixed_float16": ("AveragePooling3D", "MaxPooling3D", "AdaptiveMaxPooling3D"),
    "mixed_bfloat16": ("STFTSpectrogram",),
    "bfloat16": ("STFTSpectrogram", "LSTM", "GRU", "RNN", "Bidirectional"),  # No orthogonal start.
}
FIXED_SHAPE = ("EinsumDense", "Reshape", "RepeatVector", "Cell", "ConvLSTM")


def long_inputs(use):
    """Longer than bfloat16 can count, with values that it holds exactly."""
    is_looped = any(part in use.name for part in ("RNN", "GRU", "LSTM", "Bi", "Time"))
    length = 30 if is_looped else 300 if "Attention" in use.name else 3000
    lengths = {SEQUENCE: length, IMAGE: 300, VOLUME: 300}
    if any(part in use.name for part in FIXED_SHAPE):
        lengths = {}
    shapes = [(2, lengths.get(shape, shape[0]), *shape[1:]) for shape in use.shapes]
    random, unit = np.random.default_rng(0), 2 if use.name.startswith("Rand") else 1 / 128
    return [tf.constant(random.integers(1, 128, shape) * unit, "float32") for shape in shapes]


def result_of(use, policy):
    layer, inputs = attached(use.build, policy), long_inputs(use)
    mode = {"training": True} if "training" in inspect.signature(layer.call).parameters else {}
    call = lambda: layer(inputs) if use.listed else layer(*inputs, **mode)
    call()
    random = np.random.default_rng(1)
    for weight in (
        layer.trainable_weights + [getattr(layer, "vector_u", None)][: "Spec" in use.name]
    ):
        if weight is not None:
            weight.assign(random.integers(-8, 9, weight.shape) / 16)
    return call()


@pytest.mark.cells
@pytest.mark.parametrize(
    "use", [each for each in USES if not each.name.endswith("Embedding")], ids=lambda use: use.name
)
def test_every_layer_is_within_a_few_roundings_on_long_inputs(use):
    exact = result_of(use, "float32")
    able = (p for p in ROUNDING if not any(part in use.name for part in UNABLE[p]))
    errors = {p: relative_error(result_of(use, p), exact) / ROUNDING[p] for p in able}
    limit = 8 if "Attention" in use.name else 3  # Its scores and its weights are activations too.
    assert {policy: error for policy, error in errors.items() if not error < limit} == {}


def built_in(module, base):
    classes = {name: each for name, each in vars(module).items() if inspect.isclass(each)}
    bases = "Loss", "Metric", "MeanMetricWrapper", "Mean", "Sum", "CTC"
    return [each for name, each in classes.items() if issubclass(each, base) and name not in bases]


def problem_for(cls):
    """Its arguments, labels that no half dtype holds, and predictions that both do."""
    name, random = cls.__name__, np.random.default_rng(0)
    rows, classes = (16, 2100) if "Categorical" in name else (64 if name == "Circle" else 3000, 8)
    labels, predictions = (
        random.integers(-8, 0, rows) % classes,
        random.integers(1, 128, (rows, classes)),
    )
    predictions[np.arange(rows), labels - np.arange(rows) % 2] = 128
    predictions = predictions / 128
    if name.startswith("Sparse") or name in ("CategoricalGeneralizedCrossEntropy", "Circle"):
        y = labels
    elif "Categorical" in name or name.startswith("OneHot"):
        y = np.eye(classes)[labels]
    else:
        y = random.integers(0, 2, predictions.shape) if "IoU" in name else predictions + 1 / 3000
    sizes = {"IoU": (2, [1]), "MeanIoU": (2,), "OneHotIoU": (8, [1]), "OneHotMeanIoU": (8,)}
    return sizes.get(name, (0.5,) * ("At" in name)), y.astype("float32"), predictions


@pytest.mark.parametrize(
    "cls",
    [*built_in(keras.losses, keras.Loss), *built_in(keras.metrics, keras.Metric)],
    ids=lambda cls: f"{cls.__module__.split('.')[2]}.{cls.__name__}",
)
def test_every_loss_and_metric_gives_float32s_value(cls):
    arguments, y, predictions = problem_for(cls)
    exact = cls(*arguments)(y, tf.constant(predictions, "float32"))
    for policy in ROUNDING:
        model = Holder(lambda: cls(*arguments), policy)
        assert_close(
            model.layer(y, tf.cast(predictions, keras.DTypePolicy(policy).compute_dtype)), exact
        )
