"""Taylor mode's rules, through `partials` and `derivatives`. Nested tapes would warn, and fail."""

import contextlib
import functools
import math
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import mixedgrad as mg
from tests.support import array, assert_close, mlp, normal, relative_error
from tests.taylor.references import nested, nested_apart, nested_laplacian, noting_fallbacks, scalar

X = normal(3, 4, dtype=tf.float64) / 2
MIXER = normal(4, 4, dtype=tf.float64, seed=1) / 2
INDICES = [(0, 0, 0), (0, 1, 1), (2,)]


def inner(x):
    """Gives the function under test a series with every term."""
    return tf.sin(x @ MIXER) * 0.9


def check(f, x=X, indices=INDICES, run=lambda f, x: f(x), tolerance=1e-9):
    def both(x):
        return mg.derivatives(f, x, "laplacian"), *mg.partials(f, x, indices)

    with noting_fallbacks() as fallbacks:
        found = run(both, x)
    expected = nested_laplacian(f, x), *(nested(f, x, index) for index in indices)
    assert_close(found, expected, tolerance, tolerance)
    return fallbacks[:1]


RULES = {
    "tanh, sigmoid, softplus": lambda x: tf.math.tanh(x) + tf.sigmoid(2 * x) + tf.nn.softplus(x),
    "silu, mish, softsign": lambda x: tf.nn.silu(x, 1.5) + ops.silu(x) + tf.nn.softsign(x),
    "gelu": lambda x: ops.gelu(x) + ops.gelu(x, approximate=False) + tf.math.erfc(x),
    "elu": lambda x: tf.nn.elu(x) + 2 * tf.nn.selu(x),
    "rectifiers": lambda x: tf.nn.relu(x) + tf.nn.relu6(8 * x) + tf.nn.leaky_relu(x) + tf.abs(x),
    "choices": lambda x: tf.maximum(x, x * x) + tf.minimum(x, 0.1) + tf.where(x > 0, x, x * x),
    "exponentials": lambda x: tf.exp(x) + tf.math.expm1(-x) + tf.sinh(x) + tf.cosh(2 * x),
    "logarithms": lambda x: tf.math.log(x + 2) + tf.math.log1p(x / 2),
    "trigonometry": lambda x: tf.cos(x) + tf.tan(x) + tf.atan(x),
    "roots": lambda x: tf.sqrt(x + 1) + tf.math.rsqrt(x + 2) + tf.math.reciprocal(x + 2),
    "powers": lambda x: tf.square(x) + x**3 + (x + 1) ** np.array([0, 1, 2.5, -1]),
    "quotients": lambda x: x / (2 + x[:, :1]) + 1 / (2 + x) + x / 3,
    "differences": lambda x: (
        tf.math.squared_difference(x, x[:, :1] ** 2)
        + tf.math.squared_difference(x[:, :1], MIXER[0])
    ),
    "softmax": lambda x: tf.nn.softmax(3 * x) + tf.nn.log_softmax(x),
    "products": lambda x: tf.einsum("bi,bj->bij", x, x) @ (x[:, :, None] * MIXER),
    "shapes": lambda x: tf.concat([tf.pad(x, [[0, 0], [1, 0]]), tf.tile(x, [1, 2])[:, ::-3]], 1),
    "several results": lambda x: (
        tf.multiply(*tf.split(x, 2, 1)) * tf.unstack(x, axis=1)[0][:, None]
    ),
    "reductions": lambda x: tf.reduce_max(x, 1) * tf.reduce_mean(x, 1) + ops.logsumexp(x, 1),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_matches_nested_float64_tapes(name):
    assert check(scalar(lambda x: RULES[name](inner(x)))) == []


OTHERS = {
    "Lgamma": lambda x: tf.math.lgamma(x + 2),
    "Asinh": tf.asinh,
    "Atan2": lambda x: tf.atan2(x, x[:, :1] + 2),
    "Pow": lambda x: (x + 2) ** x,
    "Cumprod": lambda x: tf.math.cumprod(x + 2, 1),
    "MatrixInverse": lambda x: tf.linalg.inv(tf.reshape(x, [-1, 2, 2]) + 3 * np.eye(2)),
    "ComplexAbs": lambda x: tf.abs(tf.complex(x + 2, x * x)),
}


@pytest.mark.parametrize("op", OTHERS)
def test_an_op_with_no_rule_is_nested_by_itself(op):
    assert check(scalar(lambda x: OTHERS[op](inner(x)))) == [op]


def in_float64(*stack, shape):
    keras.config.set_dtype_policy("float64")
    x = inputs = keras.Input(shape)
    for layer in stack:
        x = layer()(x)
    return keras.Model(inputs, x)


def attention():
    layer = layers.MultiHeadAttention(2, 2)
    return lambda x: layer(x, x, use_causal_mask=True)


NETWORKS = {
    "convolutions": (
        lambda: layers.Conv2D(3, 2, padding="same", activation="tanh"),
        lambda: layers.DepthwiseConv2D(1, activation="silu"),
        layers.BatchNormalization,
        lambda: layers.Conv2DTranspose(2, 2, activation="gelu"),
        lambda: layers.MaxPooling2D(2, 1),
        layers.GlobalAveragePooling2D,
    ),
    "a transformer": (
        lambda: layers.Reshape((2, 2)),
        lambda: layers.Dense(4, "tanh"),
        layers.LayerNormalization,
        attention,
        layers.RMSNormalization,
        lambda: layers.GroupNormalization(2),
    ),
}


@pytest.mark.each_once
@pytest.mark.parametrize("name", NETWORKS)
def test_keras_layers(run, name):
    f = scalar(in_float64(*NETWORKS[name], shape=(2, 2, 1)))
    assert check(f, tf.reshape(X, [3, 2, 2, 1]), [(0, 1, 1)], run, 1e-6) == []


@pytest.mark.each_once
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_keras_layers_with_an_unknown_batch(name, jit_compile):
    """`Dense` on a sequence is a `tf.tensordot`, which reshapes to (None, None)."""
    f = scalar(in_float64(*NETWORKS[name], shape=(2, 2, 1)))
    spec, x = tf.TensorSpec([None, 2, 2, 1], "float64"), tf.reshape(X, [3, 2, 2, 1])
    traced = tf.function(
        lambda x: mg.derivatives(f, x, "laplacian"), [spec], jit_compile=jit_compile
    )
    assert_close(traced(x), nested_laplacian(f, x), 1e-6)


@pytest.mark.filterwarnings("ignore:mixedgrad can't vectorize")
def test_a_tensordot_over_an_unknown_batch_is_an_interaction():
    def f(x):
        pairs = tf.reshape(x, [-1, 2, 2])
        return tf.tensordot(tf.sin(pairs), tf.tensordot(pairs, pairs, [[0, 1], [0, 1]]), 1)

    laplacian = lambda x: mg.derivatives(scalar(f), x, "laplacian")
    with pytest.warns(UserWarning, match="nested tapes: examples may interact"):
        found = tf.function(laplacian, [tf.TensorSpec([None, 4], "float64")])(X)
    assert_close(found, sum(nested_apart(scalar(f), X, (i, i)) for i in range(4)), 1e-9)


def test_a_called_function_is_seen_through(run):
    called = tf.function(lambda x: tf.nn.silu(inner(x)) * x, autograph=False)
    assert check(scalar(lambda x: tf.exp(called(x))), indices=[(0, 1, 1)], run=run) == []


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_recurrent_layer_is_nested_by_itself(jit_compile):
    """Keras takes its float64 products in float32."""
    f = scalar(in_float64(lambda: layers.SimpleRNN(2), shape=(2, 2)))
    compiled = lambda f, x: tf.function(f, jit_compile=jit_compile, autograph=False)(x)
    assert check(f, tf.reshape(X, [3, 2, 2]), [(0, 3)], compiled, 1e-6) == ["While"]


def test_a_scan_whose_lists_have_no_declared_shape():
    f = scalar(lambda x: tf.transpose(tf.scan(lambda a, b: tf.sin(a + a * b), tf.transpose(x))))
    found = tf.function(lambda x: mg.derivatives(f, x, "laplacian"), autograph=False)(X)
    assert_close(found, nested_laplacian(f, X), 1e-9)


def test_a_laplacian_of_a_laplacian():
    def f(x):
        y = tf.concat([tf.sin(x), x[:, :1] * x[:, 1:]], 1)
        return tf.reduce_max(y, 1) * tf.exp(tf.reduce_mean(y, 1))

    laplacian = lambda f: lambda x: mg.derivatives(f, x, "laplacian")
    found = tf.function(laplacian(laplacian(f)), [tf.TensorSpec([None, 2], "float64")])(X[:, :2])
    xxxx, xxyy, yyyy = (nested(f, X[:, :2], each) for each in ((0,) * 4, (0, 0, 1, 1), (1,) * 4))
    assert_close(found, xxxx + 2 * xxyy + yyyy, 1e-9)


def test_a_branch(run):
    f = lambda x: tf.cond(tf.reduce_max(x) < 99, lambda: inner(x) ** 2, lambda: x)
    check(scalar(lambda x: tf.exp(f(x))), indices=[(0, 1, 1)], run=run)


def test_a_branch_that_holds_an_op_with_no_forward_rule_takes_nested_tapes(run):
    """Its backward pass reads values that it saved, which must not pass for constants."""
    curved = lambda x: tf.linalg.det(tf.reshape(inner(x), [-1, 2, 2]))
    f = lambda x: tf.cond(tf.reduce_max(x) < 99, lambda: curved(x), lambda: x[:, 0])
    warns = pytest.warns(UserWarning, match="nested tapes: StatelessIf holds an op|slower loop")
    with contextlib.nullcontext() if run.mode == "eager" else warns:
        (found,) = run(lambda x: mg.partials(f, x, [(0, 1)]), X)
    assert_close(found, nested(curved, X, (0, 1)), 1e-9)


@pytest.mark.core
def test_closed_forms_to_the_tenth_order(run):
    x, orders = X[:, :1], range(1, 11)
    f = lambda x: tf.concat([tf.sin(2 * x), tf.exp(x) * x, 1 / (2 - x), tf.math.log(3 + x)], 1)
    z, factorial = array(x), math.factorial
    expected = [
        np.hstack(
            [
                2**n * np.sin(2 * z + n * np.pi / 2),
                np.exp(z) * (z + n),
                factorial(n) / (2 - z) ** (n + 1),
                -factorial(n - 1) / (-3 - z) ** n,
            ]
        )
        for n in orders
    ]
    assert_close(run(lambda x: mg.partials(f, x, [(0,) * n for n in orders]), x), expected, 1e-9)


def test_the_ops_grow_as_a_polynomial_of_the_order():
    def count(order):
        traced = tf.function(lambda x: mg.partials(lambda x: inner(inner(x)), x, [(0,) * order]))
        return len(traced.get_concrete_function(X).graph.get_operations())

    assert count(12) < 2**3 * count(6)


@pytest.mark.parametrize("activation", ["gelu", "mish", lambda x: x + tf.sin(3 * x) ** 2])
def test_an_activation_of_several_ops_costs_each_direction_what_tanh_does(activation):
    def ops_on_every_direction(activation):
        network = mlp(7, 5, 5, 1, activation=activation)
        traced = tf.function(lambda x: mg.derivatives(network, x, "laplacian"), autograph=False)
        graph = traced.get_concrete_function(normal(3, 7)).graph
        return sum(y.shape == (3, 7, 5) for op in graph.get_operations() for y in op.outputs)

    assert 0 < ops_on_every_direction(activation) <= ops_on_every_direction("tanh")


def test_xla_takes_a_cosine_once_and_not_for_each_direction():
    network = mlp(7, 5, 5, 1, activation=tf.sin)
    traced = tf.function(lambda x: mg.derivatives(network, x, "laplacian"), jit_compile=True)
    kernels = traced.experimental_get_compiler_ir(normal(3, 7))(stage="optimized_hlo").split("\n}")
    with_cosine = [each for each in kernels if " cosine(" in each]
    assert with_cosine
    assert not any(re.search(r"-> f32\[(3,7|21),5\]", each) for each in with_cosine)


def test_a_chain_too_long_for_one_shortcut():
    f = lambda x: functools.reduce(lambda y, _: 1.001 * y, range(300), tf.sin(x))
    assert_close(mg.partials(f, X[:, :1], [(0, 0)])[0], -(1.001**300) * np.sin(X[:, :1]), 1e-9)


def test_a_chain_drops_an_infinite_term_on_the_side_that_it_does_not_take(run):
    def f(x):
        root = tf.reduce_sum(tf.sqrt(x), 1)
        return tf.where(root > 2, tf.sin(2 * root), tf.zeros_like(root))

    assert_close(run(lambda x: mg.derivatives(f, x, "laplacian"), tf.constant([[0.0, 1]])), [0])


def test_whole_powers_and_dead_branches_at_zero(run):
    f = lambda x: tf.concat([x**2, x**3, tf.sqrt(tf.nn.relu(x - 1)), tf.where(x > 1, 1 / x, x)], 1)
    found = run(lambda x: mg.partials(f, x, [(0,) * n for n in (1, 2, 3, 4)]), tf.zeros([1, 1]))
    assert_close(tf.concat(found, 0), [[0, 0, 0, 1], [2, 0, 0, 0], [0, 6, 0, 0], [0, 0, 0, 0]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_saturated_activations_keep_their_tails_in_half_precision(run, dtype):
    f = lambda x: tf.concat([tf.tanh(tf.cast(x, dtype)), tf.sigmoid(2 * tf.cast(x, dtype))], 1)
    exact = lambda x: tf.raw_ops.Tanh(x=x)
    x, indices = tf.constant([[6.0]]), [(0, 0), (0, 0, 0, 0)]
    for index, found in zip(indices, run(lambda x: mg.partials(f, x, indices), x), strict=True):
        expected = nested(exact, tf.cast(x, "float64"), index) * np.array([1, 0.5])
        assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed):
    random = np.random.default_rng(seed)
    pool = [tf.sin, tf.sigmoid, tf.nn.softmax, tf.asinh, ops.gelu, inner, tf.square]
    joins = [tf.add, tf.multiply, tf.maximum, lambda a, b: a / (1 + b * b), tf.subtract]
    plan = random.integers(1000, size=(5, 4))

    def f(x):
        values = [x, inner(x)]
        for unary, join, a, b in plan:
            first = pool[unary % len(pool)](values[-1 - a % 2])
            values.append(joins[join % len(joins)](first, values[b % len(values)]))
        return values[-1] + values[-2]

    check(scalar(f), indices=[tuple(random.integers(4, size=3))])
