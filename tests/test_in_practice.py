"""Combinations of features that users reach for, each against the stock tape or a closed form."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.support import STOCK_TAPE, assert_close, gradient, mlp, normal, relative_error
from tests.training.models import attached, batches, dataset, fit

# A cotangent that float16 can't hold, so that a rule which rounds it gives zero.
TINY = 2.0**-40


def test_keras_remat_and_custom_gradient(run):
    @keras.ops.custom_gradient
    def tripled(x):
        return x, lambda upstream: 3 * upstream

    dense, x = mlp(3, 4, 2), normal(2, 3)
    function = lambda x, _: tripled(keras.remat(dense)(x))
    expected = gradient(lambda x, _: 3 * dense(x), x, dense.weights[0].value, tape=STOCK_TAPE)
    assert_close(run(lambda x: gradient(function, x, dense.weights[0]), x), expected)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_grouped_convolution_which_keras_compiles_apart(run_without_xla, policy):
    """Its values are eighths, so that float16's forward pass is exact."""
    conv, x = layers.Conv2D(4, 2, groups=2, dtype=policy), tf.round(normal(2, 3, 3, 4) * 8) / 8
    conv.build(x.shape)
    conv.kernel.assign(tf.round(conv.kernel * 8) / 8)

    def by_groups(x, kernel):
        halves = zip(tf.split(x, 2, -1), tf.split(kernel, 2, -1), strict=True)
        return tf.concat([tf.nn.conv2d(*each, 1, "VALID") for each in halves], -1) ** 2

    expected = gradient(by_groups, x, conv.kernel.value, tape=STOCK_TAPE)
    loss = lambda x, _: tf.cast(conv(x), "float32") ** 2 * TINY
    ours = run_without_xla(lambda x: gradient(loss, x, conv.kernel), x)
    assert_close([each / TINY for each in ours], expected)


def test_the_tape_inside_vectorized_map_and_a_dataset():
    x = tf.range(3.0)
    assert_close(tf.vectorized_map(lambda x: gradient(tf.square, x), x), 2 * x)
    assert list(tf.data.Dataset.from_tensor_slices(x).map(mg.grad(tf.square))) == [0, 2, 4]


def test_an_eager_record_can_be_walked_inside_a_function():
    x = tf.constant([1.0, 2.0])
    with mg.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = tf.reduce_mean((x + 1) * x)
    assert_close(tf.function(lambda scale: tape.gradient(y, x, scale))(tf.constant(2.0)), [3, 5])


@pytest.mark.parametrize(("persistent", "size"), [(False, TINY), (True, 1)])
def test_a_called_half_precision_lstm_on_an_eager_tape(persistent, size):
    """On a persistent tape, the loop's saved values leave the call, and keep half adjoints."""
    model, exact = (
        keras.Sequential([keras.Input((5, 2)), layers.LSTM(3, dtype=policy)])
        for policy in ("mixed_float16", "float32")
    )
    exact.set_weights(model.get_weights())
    x, called = normal(2, 5, 2), tf.function(model)
    loss = lambda x: tf.cast(called(x), "float32") * size
    ours = gradient(loss, x, tape=lambda: mg.GradientTape(persistent))
    # Five steps of a forward pass that rounds to 2 ** -11.
    assert relative_error(ours / size, gradient(exact, x, tape=STOCK_TAPE)) < 2e-3
    assert np.any(gradient(loss, x, tape=STOCK_TAPE)) == persistent


@pytest.mark.parametrize("jit", [False, True])
def test_a_half_tensor_array_and_variable_in_a_branch_in_a_loop(jit):
    w = tf.Variable(1, dtype="float16")

    @tf.function(jit_compile=jit)
    def program(x):
        with mg.GradientTape() as tape:
            tape.watch(x)
            out = tf.TensorArray("float16", 6000, element_shape=[])
            for i in tf.range(6000):
                tf.autograph.experimental.set_loop_options(maximum_iterations=6000)
                if i % 2 == 0:  # noqa: SIM108 (AutoGraph makes a branch of this)
                    out = out.write(i, x * w)
                else:
                    out = out.write(i, x * 0)
            y = out.stack()
        return tape.gradient(y, [x, w])

    assert_close(program(tf.ones([], "float16")), [3000, 3000])


@pytest.mark.parametrize("mode", ["auto", "reverse", "forward"])
def test_jacobians_by_weights_through_an_embedding_and_a_called_function(run_without_xla, mode):
    model = keras.Sequential(
        [keras.Input((2,), dtype="int32"), layers.Embedding(3, 2), layers.Dense(9, "tanh")]
    )
    called, weights = tf.function(tf.sin, autograph=False), [w.value for w in model.weights]

    def jacobians(tape, **options):
        with tape(persistent=True) as recording:
            y = called(model(tf.constant([[0, 2], [2, 2]])))
        return recording.jacobian(y, weights, **options)

    assert_close(
        run_without_xla(lambda: jacobians(mg.GradientTape, mode=mode)),
        jacobians(STOCK_TAPE, experimental_use_pfor=False),
    )


def test_callbacks_that_save_restore_and_change_the_rate(tmp_path):
    model = attached("float16")
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
        keras.callbacks.ReduceLROnPlateau(mode="max", patience=1, factor=0.5),
        keras.callbacks.EarlyStopping(mode="max", patience=2, restore_best_weights=True),
    ]
    data = dataset(batches(3))
    history = fit(model, batches(3), epochs=9, validation_data=data, callbacks=callbacks)
    assert history["learning_rate"] == pytest.approx([0.01, 0.01, 0.005])
    assert model.evaluate(data, verbose=0)[0] == pytest.approx(history["val_loss"][0])
    assert keras.saving.load_model(tmp_path / "last.keras").optimizer.iterations.numpy() == 9


@keras.saving.register_keras_serializable("tests")
class SelfAttention(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = mg.layers.JacobianPenalty(layers.MultiHeadAttention(1, 2), name="mha")
        self.head = mg.layers.SpectralPenalty(layers.Dense(1), name="head")

    def call(self, x, training=False):
        return self.head(self.attention(x, value=x, use_causal_mask=True))


@pytest.mark.parametrize(
    "make",
    [SelfAttention, lambda: keras.Sequential([mg.layers.GradientPenalty(layers.Dense(1))])],
    ids=["subclassed", "no input"],
)
def test_penalties_in_models_that_are_built_by_their_first_batch(tmp_path, make):
    model, x = mg.attach(make()), normal(4, 3, 2)
    model.compile("sgd", "mse")
    model.fit(x, np.ones([4, 3, 1]), verbose=0)
    model.save(tmp_path / "model.keras")
    for other in (
        keras.saving.load_model(tmp_path / "model.keras"),
        mg.layers.without_penalties(model),
    ):
        assert_close(other(x), model(x))
