"""Jacobians through a graph's loops and branches are vectorized, or they would warn and fail."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.support import STOCK_TAPE, array, assert_close, gradient, normal, relative_error

X = normal(2, 3, 2) * np.float32([[[1], [1], [0]], [[1], [1], [1]]])  # The first one is padded.
STACKS = {
    "LSTM": lambda: [layers.LSTM(3)],
    "masked, both ways": lambda: [
        layers.Masking(),
        layers.Bidirectional(layers.GRU(2, return_sequences=True)),
    ],
}


def batch_jacobian(f, x, tape=mg.GradientTape, **options):
    with tape() as recording:
        recording.watch(x)
        y = f(x)
    return recording.batch_jacobian(y, x, **options)


def by_stock(f, x):
    """Eagerly, where a recurrent layer is no loop."""
    return batch_jacobian(f, x, lambda: STOCK_TAPE(persistent=True), experimental_use_pfor=False)


def compiled(function, jit_compile, batch=None):
    spec = tf.TensorSpec([batch, *X.shape[1:]])
    return tf.function(function, [spec], jit_compile=jit_compile, autograph=False)


@pytest.mark.core
@pytest.mark.each_once
@pytest.mark.filterwarnings("ignore:.*does not support masking")  # They do use the mask.
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(("jit_compile", "policy"), [(False, "float32"), (True, "mixed_float16")])
def test_recurrent_layers_in_both_modes(stack, jit_compile, policy):
    exact = keras.Sequential([keras.Input((3, 2)), *STACKS[stack]()])
    keras.config.set_dtype_policy(policy)
    model = keras.Sequential([keras.Input((3, 2)), *STACKS[stack]()])
    model.set_weights(exact.get_weights())
    both = lambda x: [batch_jacobian(model, x, mode=mode) for mode in ("reverse", "forward")]
    for found in compiled(both, jit_compile)(X):
        assert relative_error(found, by_stock(exact, X)) < (1e-5 if policy == "float32" else 0.005)


@pytest.mark.each_once
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["reverse", "forward"])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_result_in_chunks_can_be_trained_on(mode, jit_compile):
    """An LSTM splits its gates, on an axis that XLA must still know in the backward loop."""
    model = keras.Sequential([keras.Input((3, 2)), layers.LSTM(4)])

    def gradients(x, tape, jacobian):
        with tape() as outer:
            loss = tf.reduce_sum(jacobian(model, x) ** 2)
        return outer.gradient(loss, model.trainable_weights)

    ours = lambda f, x: batch_jacobian(
        f, x, mode=mode, parallel_iterations=None if jit_compile else 3
    )
    found = compiled(lambda x: gradients(x, mg.GradientTape, ours), jit_compile)(X)
    assert_close(found, gradients(X, STOCK_TAPE, by_stock), 1e-4)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_by_the_weights(mode):
    model = keras.Sequential([keras.Input((3, 2)), layers.SimpleRNN(2)])

    def jacobians(x, tape, **options):
        with tape(persistent=True) as recording:
            y = model(x)
        return recording.jacobian(y, model.trainable_weights, **options)

    found = compiled(lambda x: jacobians(x, mg.GradientTape, mode=mode), True, 2)(X)
    assert_close(found, jacobians(X, STOCK_TAPE, experimental_use_pfor=False), 1e-4)


@pytest.mark.parametrize("traced", [False, True])
def test_per_example_gradients_and_series_through_a_call_that_holds_a_loop(traced):
    weight, x = tf.Variable(0.5), normal(3, 2)
    plain = lambda x: tf.transpose(tf.scan(lambda a, b: weight * a * b, tf.transpose(x)))[:, -1]
    called = tf.function(plain, autograph=False)

    def both(x):
        return mg.per_example_gradients(called, weight, x), *mg.partials(called, x, [(0, 1)])

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*a loop's or a branch's saved values")
        found = (tf.function(both, autograph=False) if traced else both)(x)
    assert_close(found, (np.prod(x, 1), np.full(3, 0.5)))


def test_forward_mode_sees_the_weight_that_was_read():
    weight = tf.Variable(2.0)

    def jacobian(x):
        with mg.GradientTape() as tape:
            tape.watch(x)
            y = tf.scan(lambda total, each: total * weight + each, tf.tile(x[0, 0, :1], [3]))
        weight.assign(10.0)
        return tape.jacobian(y, x, mode="forward")[:, 0, 0, 0]

    assert_close(compiled(jacobian, False, 2)(X), [1, 3, 7])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_forward_mode_through_the_branch_that_is_taken(jit_compile):
    options = [tf.sin, lambda x: 2 * x[:, ::-1] ** 2, tf.zeros_like]

    def jacobians(x):
        def choosing(index):
            choice = tf.cast(x[0, 2, 0], "int32") + index  # That entry is 0.
            either = lambda x: tf.switch_case(choice - 1, [lambda f=f: f(x) for f in options[1:]])
            return lambda x: tf.cond(choice == 0, lambda: options[0](x), lambda: either(x))

        return [batch_jacobian(choosing(index), x, mode="forward") for index in range(3)]

    expected = [by_stock(f, X) for f in options[:2]]
    assert_close(compiled(jacobians, jit_compile, 2)(X), [*expected, 0 * expected[0]])


def test_a_branch_that_mixes_the_examples_is_refused_in_forward_mode():
    f = lambda x: tf.cond(x[0, 0, 0] > 0, lambda: x, lambda: x - tf.reduce_mean(x, 0))
    with pytest.raises(ValueError, match="examples may interact at Mean"):
        compiled(lambda x: batch_jacobian(f, x, mode="forward"), False, 2)(X)


def test_a_loop_over_the_examples_is_refused_in_forward_mode():
    running = lambda x: tf.scan(tf.multiply, x)
    with pytest.raises(ValueError, match="examples may interact"):
        compiled(lambda x: batch_jacobian(running, x, mode="forward"), False, 2)(X)


def test_a_loops_backward_pass_adds_to_one_element_at_a_time():
    running = lambda x: tf.scan(tf.add, x)
    function = compiled(lambda x: gradient(running, x), False, 2)
    assert_close(function(X), array(X) * 0 + [[[2]], [[1]]])
    library = function.get_concrete_function().graph.as_graph_def().library
    assert "AddN" not in {node.op for each in library.function for node in each.node_def}
