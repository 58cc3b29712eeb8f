"""What lies in a called function, but on no path from a source, needs no rule."""

import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import STOCK_TAPE, assert_close, gradient, mlp, normal

pytestmark = [pytest.mark.core, pytest.mark.quick]

called = lambda function: tf.function(function, autograph=False)


def test_a_table_of_floats(run_without_xla):
    initializer = tf.lookup.KeyValueTensorInitializer([0, 1], [2.0, 5.0])
    table = tf.lookup.StaticHashTable(initializer, 0.0)
    function = called(lambda x: x * table.lookup(tf.cast(x > 0, "int32")))
    slopes = lambda x: [
        gradient(function, x),
        gradient(lambda x: gradient(called(function), x) * x, x),
    ]
    assert_close(run_without_xla(slopes, tf.constant([-1.0, 1.0])), [np.array([2, 5])] * 2)


def test_an_op_without_a_rule_behind_an_argument_that_is_not_watched(run_without_xla):
    function = called(lambda w, x: w * tf.reduce_sum(tf.random.shuffle(x)))
    x = tf.constant([1.0, 2.0])
    assert_close(run_without_xla(lambda w: gradient(lambda w: function(w, x), w), x[0]), 3)
    with pytest.raises(LookupError, match="RandomShuffle"):
        run_without_xla(lambda w: gradient(function, w, x), x[0])


def test_one_function_by_each_of_its_arguments_in_turn(run):
    function = called(lambda a, b: tf.sin(a * b))

    def program(a, b, tape):
        by_a = lambda b: gradient(lambda a: function(a, b), a, tape=tape)
        by_b = gradient(lambda b: function(a, b), b, tape=tape)
        return [by_a(b), by_b, gradient(by_a, b, tape=tape)]

    a, b = tf.constant(0.5), tf.constant(2.0)
    assert_close(run(lambda *xs: program(*xs, mg.GradientTape), a, b), program(a, b, STOCK_TAPE))


@pytest.mark.parametrize("activation", ["tanh", "silu"])
def test_an_eager_jvp_of_a_laplacian_takes_forward_mode(activation):
    """The whole Jacobian would come with a warning."""
    network, x = mlp(2, 4, 1, activation=activation, dtype="float64"), normal(3, 2, dtype="float64")
    laplacian = lambda x: mg.derivatives(network, x, "laplacian")
    expected = (laplacian(x + 1e-6) - laplacian(x - 1e-6)) / 2e-6
    assert_close(mg.jvp(laplacian, [x], [np.ones(x.shape)])[1], expected)


def test_forward_mode_through_tensorflows_own_custom_gradients():
    x = normal(3, dtype="float64")
    function = called(lambda x: tf.nn.silu(tf.tanh(x)))
    assert_close(mg.jvp(function, [x], [np.ones(3)])[1], gradient(function, x, tape=STOCK_TAPE))
