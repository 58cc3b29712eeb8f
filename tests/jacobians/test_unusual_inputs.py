"""Jacobians of programs and by sources that the stock tape can handle."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.jacobians.test_jacobians import jacobian, stock
from tests.support import assert_close, mlp, normal


@pytest.mark.parametrize("mode", ["auto", "forward"])
@pytest.mark.parametrize("method", ["jacobian", "batch_jacobian"])
def test_through_a_function_that_keras_makes_for_one_call(method, mode):
    pool, x = keras.layers.GlobalAveragePooling1D(dtype="mixed_float16"), normal(2, 4, 3)
    expected = stock(lambda x: tf.reduce_mean(x, 1), x, method)
    with mg.GradientTape() as tape:
        tape.watch(x)
        y = pool(x)
    gc.collect()
    assert_close(getattr(tape, method)(y, x, mode=mode), expected)


@pytest.mark.parametrize("persistent", [False, True])
def test_through_a_called_function_with_a_scan(persistent):
    plain, x = lambda x: tf.scan(lambda a, b: a * b + tf.sin(a), x), normal(3, 2)
    with mg.GradientTape(persistent) as tape:
        tape.watch(x)
        y = tf.function(plain, autograph=False)(x)
    with pytest.warns(UserWarning, match="a loop's or a branch's saved values"):
        assert_close(tape.jacobian(y, x), stock(plain, x))


def test_through_a_sparse_softmax():
    places = [[0, 0], [0, 2], [1, 1], [1, 2]]
    function = lambda x: tf.sparse.softmax(tf.SparseTensor(places, x, [2, 3])).values
    assert_close(jacobian(function, normal(4)), stock(function, normal(4)))


@pytest.mark.parametrize("mode", ["auto", "reverse", "forward"])
def test_by_a_variable_of_unknown_length(run_without_xla, mode):
    variable = tf.Variable([1.0, 2], shape=[None])
    program = lambda: jacobian(lambda v: tf.tile(v * v, [2]), variable, mode=mode)
    assert_close(run_without_xla(program), [[2, 0], [0, 4]] * 2)


@pytest.mark.parametrize("method", ["jacobian", "batch_jacobian"])
def test_inside_a_forward_accumulator(method):
    model, x = mlp(2, 3, 4), normal(2, 2)

    def tangent(compute):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            result = compute(model, x, method)
        return [result, accumulator.jvp(result)]

    assert_close(tangent(jacobian), tangent(stock), atol=1e-5)


@pytest.mark.parametrize("make", [tf.identity, tf.RaggedTensor.to_sparse])
def test_a_batch_jacobian_by_ragged_or_sparse_rows_is_refused(make):
    source = make(tf.ragged.constant([[1.0, 2], [], [4]]))
    with mg.GradientTape() as tape:
        tape.watch(source)
        y = tf.square(source.values)
    with pytest.raises(ValueError, match=r"needs a dense source.*use jacobian"):
        tape.batch_jacobian(y, source)
    assert_close(tape.jacobian(y, source), np.diag([2, 4, 8]))


def test_an_unlimited_budget_is_accepted_and_words_are_not():
    assert_close(jacobian(tf.square, tf.ones(2), max_bytes=np.inf), 2 * np.eye(2))
    for wrong in ("1GB", np.nan):
        with pytest.raises(ValueError, match=r"`max_bytes` must be.*2\*\*30.*Received"):
            jacobian(tf.square, tf.ones(2), max_bytes=wrong)


def test_eager_per_example_gradients_keep_nothing_that_the_loss_closes_over():
    model, weights = mlp(2, 3, 3, activation="silu"), tf.ones([300, 3])
    held = weakref.ref(weights)
    mg.per_example_gradients(lambda x, w=weights: model(x) * w, model.weights, normal(2, 2))
    del weights
    gc.collect()
    assert held() is None


def test_none_among_the_arguments_is_passed_on_and_gets_none():
    function = lambda state: state["a"] ** 2 if state["b"] is None else None
    state = {"a": 3.0, "b": None}
    assert_close(mg.grad(function)(state), {"a": 6, "b": None})
    assert_close(mg.jacobian(function)(state), {"a": 6, "b": None})
    assert_close(mg.jvp(function, (state,), ({"a": 1.0, "b": None},))[1], 6)
    assert_close(mg.hvp(function, (state,), ({"a": 1.0, "b": None},))[0], {"a": 2, "b": None})
