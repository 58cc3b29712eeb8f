"""Slopes keep their relative accuracy where an activation saturates, at the first two orders."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, softmax

import mixedgrad as mg
from tests.support import STOCK_TAPE, array, assert_close, gradient

pytestmark = pytest.mark.quick

X = np.array([-40.0, -20, -9, -0.75, 0.5, 9, 20, 40])
bell = lambda x: expit(x) * expit(-x)
turn = lambda x: -np.tanh(x / 2) * bell(x)
below = lambda x: np.where(x < 0, np.exp(x), 0)
gauss = lambda x: 2 / np.sqrt(np.pi) * np.exp(-(x**2) / 25)
SELU = 1.0507009873554805, 1.0507009873554805 * 1.6732632423543772

# The function, and closed forms of its first two derivatives.
ACTIVATIONS = {
    "sigmoid": (tf.sigmoid, bell, turn),
    "tanh": (tf.tanh, lambda x: 4 * bell(2 * x), lambda x: 8 * turn(2 * x)),
    "softplus": (tf.math.softplus, expit, bell),
    "log_sigmoid": (tf.math.log_sigmoid, lambda x: expit(-x), lambda x: -bell(x)),
    "silu": (tf.nn.silu, lambda x: expit(x) + x * bell(x), lambda x: 2 * bell(x) + x * turn(x)),
    "elu": (tf.nn.elu, lambda x: below(x) + (x > 0), below),
    "selu": (
        tf.nn.selu,
        lambda x: SELU[1] * below(x) + SELU[0] * (x > 0),
        lambda x: SELU[1] * below(x),
    ),
    "softsign": (
        tf.nn.softsign,
        lambda x: (1 + abs(x)) ** -2,
        lambda x: -2 * np.sign(x) * (1 + abs(x)) ** -3,
    ),
    "erf": (
        lambda x: tf.math.erf(x / 5),
        lambda x: gauss(x) / 5,
        lambda x: -2 * x / 125 * gauss(x),
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_reverse_forward_and_taylor_mode(run, dtype):
    def derivatives(function, x):
        slope = lambda x: gradient(function, x)
        pushed = lambda f: mg.jvp(f, [x], [tf.ones_like(x)])[1]
        series = mg.partials(function, x[:, None], [(0,), (0, 0)])
        return [
            [slope(x), pushed(function), series[0][:, 0]],
            [gradient(slope, x), pushed(slope), series[1][:, 0]],
        ]

    program = lambda x: {name: derivatives(row[0], x) for name, row in ACTIVATIONS.items()}
    errors = {
        (name, order): np.abs(array(found) - exact(X)) / np.maximum(np.abs(exact(X)), 1e-300)
        for name, orders in run(program, tf.constant(X, dtype)).items()
        for order, (found, exact) in enumerate(zip(orders, ACTIVATIONS[name][1:], strict=True), 1)
    }
    limit = 2e-5 if dtype == "float32" else 1e-12
    assert {key: error.max() for key, error in errors.items() if not error.max() < limit} == {}


def test_higher_orders_keep_the_tails_and_the_small_values_near_zero(run):
    x = np.array([-20, -7, -1e-5, 1e-5, 0.5, 7, 20], "float32")
    y, slope = np.tanh(array(x)), np.cosh(array(x)) ** -2

    def program(x):
        second = lambda x: gradient(lambda x: gradient(tf.tanh, x), x)
        return [second(x), gradient(second, x)]

    expected = [-2 * y * slope, (4 * y**2 - 2 * slope) * slope]
    assert_close(run(program, tf.constant(x)), expected, 2e-5, 0)


def test_the_stock_tape_loses_the_tail():
    assert gradient(tf.sigmoid, tf.constant(20.0), tape=STOCK_TAPE) == 0


@pytest.mark.usefixtures("kernels")
def test_half_inputs_at_both_orders(run):
    def derivatives(function, x):
        slope = lambda x: gradient(lambda x: function(tf.cast(x, "bfloat16")), x)
        return [slope(x), gradient(slope, x)]

    names = ["sigmoid", "tanh", "softplus", "silu", "elu"]
    found = run(
        lambda x: [derivatives(ACTIVATIONS[n][0], x) for n in names], tf.constant(X, "float32")
    )
    assert_close(found, [[exact(X) for exact in ACTIVATIONS[n][1:]] for n in names], 1e-4, 0)


def test_a_softmax_with_one_share_near_1(run):
    logits = tf.constant([20.0, 0, 1])
    shares = softmax(array(logits))
    rest = np.array([shares[1:].sum(), -shares[1], -shares[2]])

    def program(x):
        first = lambda f: lambda x: f(x)[0]
        return [
            gradient(first(tf.nn.softmax), x),
            gradient(first(tf.nn.log_softmax), x),
            gradient(lambda x: gradient(first(tf.nn.softmax), x)[0], x),
            *(
                mg.jvp(first(f), [x], [tf.one_hot(0, 3)])[1]
                for f in (tf.nn.softmax, tf.nn.log_softmax)
            ),
        ]

    assert_close(run(program, logits), [rest, rest, -rest, rest[0], rest[0]], 1e-4, 0)


def test_softmax_under_xla_on_both_sides_of_one_half(seed):
    """Rows with a tie at 1/2, a near tie, no large share, and one that rounds to 1."""
    rows = [[0, 0, -90], [1e-3, 0, -9], [0.1, 0.2, 0.3], [25, 0, 1], [0, 40, -3]]
    x, c = (
        np.array(rows, "float32"),
        np.random.default_rng(seed).permuted(np.tile([1.0, 3, 8], (5, 1)), axis=1),
    )
    y = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True)
    expected = y * np.einsum("bj,bij->bi", y, c[:, :, None] - c[:, None, :])
    slope = mg.grad(lambda x: tf.reduce_sum(tf.nn.softmax(x) * c))
    np.testing.assert_allclose(tf.function(slope, jit_compile=True)(x), expected, 1e-4, 1e-30)
