"""Differentiating through things that aren't single ops."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.support import STOCK_TAPE, assert_close, gradient, normal, plain_moments

# Keras 3.16 says this of its own recurrent layers.
pytestmark = [
    pytest.mark.core,
    pytest.mark.quick,
    pytest.mark.filterwarnings("ignore:Layer .* does not support masking"),
]


def twice(function, x, inner=mg.GradientTape, outer=mg.GradientTape):
    return gradient(lambda x: gradient(function, x, tape=inner), x, tape=outer)


def test_a_custom_gradient_with_variables_overrules_its_inside(run):
    w = tf.Variable(3.0)

    @tf.custom_gradient
    def scaled(x):
        return x * w, lambda dy, variables: (dy * 10, [dy * 100])

    assert_close(
        run(lambda x: gradient(lambda x, _: scaled(x) * 2, x, w), tf.constant(1.0)), [20, 200]
    )


def test_a_custom_gradient_gets_zeros_for_an_unused_output(run):
    @tf.custom_gradient
    def pair(x):
        return (x * 2, x * 3), lambda first, second: first * 5 + second * 7

    assert_close(run(lambda x: gradient(lambda x: pair(x)[1], x), tf.constant(1.0)), 7)


def test_recompute_grad_with_variables_and_at_second_order(run):
    w = tf.Variable(1.0)
    cube = tf.recompute_grad(lambda x: w * x**3)
    x = tf.constant(2.0)
    assert_close(run(lambda x: gradient(lambda x, _: cube(x), x, w), x), [12, 8])
    assert_close(run(lambda x: twice(cube, x), x), 12)


def test_py_function_to_third_order(run_without_xla):
    def cube(x):
        return tf.reshape(tf.py_function(lambda x: x**3, [x], tf.float32), [])

    def derivatives(x):
        return gradient(cube, x), twice(cube, x), gradient(lambda x: twice(cube, x), x)

    assert_close(run_without_xla(derivatives, tf.constant(3.0)), (27, 18, 6))


def test_a_random_py_function_is_differentiated_as_it_ran(run_without_xla):
    def program(x):
        with mg.GradientTape() as tape:
            tape.watch(x)
            y = tf.py_function(lambda x: x * np.random.uniform(), [x], tf.float32)
        return y, tape.gradient(y, x)

    assert_close(*run_without_xla(program, tf.constant(1.0)))


def test_a_random_py_function_is_refused_where_it_would_have_to_run_again():
    def noisy(x):
        return tf.py_function(lambda x: x * x * np.random.uniform(), [x], tf.float32)

    with pytest.raises(tf.errors.InvalidArgumentError, match="needs the same result"):
        tf.function(lambda x: twice(noisy, x), autograph=False)(tf.constant(1.0))


def power_loop(x):
    # `y` reaches the result only through `total`, and one turn later.
    body = lambda i, y, total: (i + 1, y * x, total + y)
    return tf.while_loop(lambda i, *_: i < 4, body, (0, x, tf.zeros_like(x)), maximum_iterations=4)[
        2
    ]


def nested_loop(x):
    body = lambda i, y: (i + 1, tf.cond(i > 0, lambda: y + power_loop(x), lambda: y * x))
    return tf.while_loop(lambda i, _: i < 3, body, (0, x), maximum_iterations=3)[1]


PROGRAMS = {  # The first and second derivatives at 2.
    "cond": (lambda x: tf.cond(x > 0, lambda: tf.square(x) * x, lambda: -x), 12, 12),
    "switch_case": (
        lambda x: tf.switch_case(tf.cast(x, "int32"), [lambda: x, lambda: -x, lambda: x**3]),
        12,
        12,
    ),
    "while_loop": (power_loop, 49, 62),
    "map_fn": (lambda x: tf.reduce_sum(tf.map_fn(lambda c: c * x**3, tf.stack([x, x]))), 64, 96),
    "function": (lambda x: tf.function(lambda x: tf.square(x) * x, autograph=False)(x), 12, 12),
    "loop in a function": (lambda x: tf.function(power_loop, autograph=False)(x), 49, 62),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_control_flow_and_calls_to_second_order(run, name):
    function, first, second = PROGRAMS[name]
    assert_close(run(lambda x: gradient(function, x), tf.constant(2.0)), first)
    assert_close(run(lambda x: twice(function, x), tf.constant(2.0)), second)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("stock", ["inner", "outer"])
def test_control_flow_and_calls_under_one_tape_of_each_kind(run_without_xla, name, stock):
    function, _, second = PROGRAMS[name]
    result = run_without_xla(lambda x: twice(function, x, **{stock: STOCK_TAPE}), tf.constant(2.0))
    assert_close(result, second)


def test_nested_control_flow(run_without_xla):
    assert_close(run_without_xla(lambda x: gradient(nested_loop, x), tf.constant(2.0)), 102)


def test_what_a_loop_or_a_branch_does_not_use_is_unconnected(run):
    def function(x, unused):
        kept, _ = tf.cond(x > 0, lambda: (x * 2, unused * 2), lambda: (x, unused))
        body = lambda i, y, other: (i + 1, y * 2, other * unused)
        return tf.while_loop(lambda i, *_: i < 2, body, (0, kept, unused), maximum_iterations=2)[1]

    assert_close(
        run(lambda *xs: gradient(function, *xs), tf.constant(1.0), tf.constant(1.0)), [8, None]
    )


def test_our_backward_function_is_not_left_for_the_stock_tape(run_without_xla):
    def make():
        return tf.function(lambda b: tf.gather_nd(b, [[0], [1]] * 1000), autograph=False)

    shared, bias = make(), tf.zeros(2, "bfloat16")
    untouched = run_without_xla(lambda b: gradient(make(), b, tape=STOCK_TAPE), bias)
    assert_close(run_without_xla(lambda b: gradient(shared, b), bias), [1000, 1000])
    assert_close(run_without_xla(lambda b: gradient(shared, b, tape=STOCK_TAPE), bias), untouched)
    assert float(tf.convert_to_tensor(untouched)[0]) != 1000


def sequence_model(*middle):
    inputs = keras.Input((5,), dtype="int32")
    x = layers.Embedding(7, 4, mask_zero=True)(inputs)
    for layer in middle:
        x = layer(x, x) if isinstance(layer, layers.MultiHeadAttention) else layer(x)
    return keras.Model(inputs, x), tf.constant([[1, 2, 3, 0, 0], [4, 4, 5, 6, 1]])


def image_model(*middle):
    return keras.Sequential([keras.Input((6, 6, 2)), *middle]), normal(3, 6, 6, 2)


MODELS = {
    "dense": lambda: image_model(layers.Dense(3, "silu"), layers.Dense(2, "softmax")),
    "convolution": lambda: image_model(
        layers.Conv2D(4, 3),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.Conv2DTranspose(2, 2),
        layers.GroupNormalization(2),
        layers.SeparableConv2D(2, 2),
    ),
    "lstm": lambda: sequence_model(layers.Bidirectional(layers.LSTM(3, return_sequences=True))),
    "gru": lambda: sequence_model(layers.GRU(3, return_sequences=True)),
    "attention": lambda: sequence_model(
        layers.MultiHeadAttention(2, 3), layers.LayerNormalization()
    ),
}


def weight_gradients(model, x, tape):
    with tape() as recording:
        loss = tf.reduce_sum(tf.sin(model(x, training=True) + 0.5))
    return list(map(tf.convert_to_tensor, recording.gradient(loss, model.trainable_weights)))


@pytest.mark.each_once
@pytest.mark.parametrize("name", MODELS)
def test_keras_layers_match_the_stock_tape(run, name):
    model, x = MODELS[name]()
    ours = run(lambda x: weight_gradients(model, x, mg.GradientTape), x)
    assert_close(ours, weight_gradients(model, x, STOCK_TAPE), rtol=2e-3, atol=2e-4)


@pytest.mark.each_once
@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_keras_layers_match_the_stock_tape_at_second_order(run, name):
    model, x = MODELS[name]()

    def second(x, tape):
        with tape() as outer:
            norm = tf.linalg.global_norm(weight_gradients(model, x, tape))
        return tf.concat(
            [tf.reshape(g, [-1]) for g in outer.gradient(norm, model.trainable_weights)], 0
        )

    with plain_moments():
        expected = second(x, STOCK_TAPE)
    ours = run(lambda x: second(x, mg.GradientTape), x)
    assert_close(ours, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@pytest.mark.filterwarnings("ignore:mixedgrad can't vectorize")
def test_a_loaded_saved_model_gives_gradients_and_jacobians(run_without_xla, tmp_path):
    model = keras.Sequential([keras.Input((4, 2)), layers.LSTM(3), layers.Dense(2, "silu")])
    x = normal(2, 4, 2)
    module = tf.Module()
    module.weights = [weight.value for weight in model.weights] + [v.value for v in model.variables]
    module.serve = tf.function(
        lambda x: model(x), input_signature=[tf.TensorSpec(x.shape)], autograph=False
    )
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))

    def both(function, weight, x, tape, **options):
        with tape(persistent=True) as recording:
            recording.watch(x)
            y = function(x)
        return recording.gradient(y, [x, weight]), recording.jacobian(y, x, **options)

    expected = both(model, model.weights[0], x, STOCK_TAPE, experimental_use_pfor=False)
    ours = run_without_xla(lambda x: both(loaded.serve, loaded.weights[0], x, mg.GradientTape), x)
    assert_close(ours, expected)


def test_an_exported_half_precision_lstm_is_differentiable(tmp_path):
    model = keras.Sequential([keras.Input((4, 2)), layers.LSTM(3, dtype="mixed_float16")])
    model.export(tmp_path, verbose=False)
    x = normal(2, 4, 2)
    loaded = tf.saved_model.load(str(tmp_path))
    ours = gradient(loaded.serve, x)
    assert_close(ours, gradient(model, x, tape=STOCK_TAPE), atol=2e-3)


@pytest.mark.parametrize("when", ["under the tape", "before", "in a loop, before"])
def test_a_variances_second_derivative_counts_the_mean(run_without_xla, when):
    """The Hessian of the variance of n numbers is 2 (I - 1/n) / n."""
    x = tf.constant([1.0, 2.0, 4.0, 9.0])
    variance = direct = lambda x: tf.nn.moments(x, [0])[1]
    if "loop" in when:
        turn = lambda i, _, x: (i + 1, direct(x), x)
        variance = lambda x: tf.while_loop(lambda i, *_: i < 2, turn, (0, 0.0, x))[1]
    if "before" in when:
        variance = tf.function(variance, autograph=False).get_concrete_function(x)
    slope = mg.grad(lambda x: variance(x))
    row = [3 / 8, -1 / 8, -1 / 8, -1 / 8]
    assert_close(run_without_xla(mg.grad(lambda x: slope(x)[0]), x), row)
    assert_close(run_without_xla(lambda x: mg.jvp(slope, (x,), (tf.eye(4)[0],))[1], x), row)


def test_a_mean_that_the_user_stops_stays_stopped(run_without_xla):
    def variance(x):
        mean = tf.stop_gradient(tf.reduce_mean(x, keepdims=True))
        return tf.reduce_mean(tf.math.squared_difference(x, mean))

    row = run_without_xla(mg.grad(lambda x: mg.grad(variance)(x)[0]), tf.constant([1.0, 2.0]))
    assert_close(row, [1, 0])
