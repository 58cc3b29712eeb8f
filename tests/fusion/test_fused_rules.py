"""Norms and activations with one op changed: the fused rule is right, or it isn't taken.

Each seed draws other formulas. `make test-wide` runs many more seeds than CI does.
"""

import contextlib
import gc
import itertools
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import ops

import mixedgrad as mg
from mixedgrad._fusion import fusing
from tests.support import HALF, KERAS, STOCK_TAPE, array, assert_close, gradient, normal

EMULATED = lambda: mg.GradientTape(kernels="emulated")
GENERAL = lambda: mg.GradientTape(kernels="float32")
compiled = lambda function, jit=True: tf.function(function, jit_compile=jit, autograph=False)


@contextlib.contextmanager
def noting_fusions():
    """Yields a list, which gets the type of each fused node."""
    found, original = [], fusing.fused

    def fused(*args):
        steps = list(original(*args))
        found.extend(node.type for node, _ in steps if node.type in ("Curve", "Norm"))
        return steps

    with mock.patch.object(fusing, "fused", fused):
        yield found


BINARY = [tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum, tf.math.squared_difference]
# Each takes an op's result and a number. Several change nothing for some or all inputs.
AFTERWARDS = [
    lambda y, c: tf.stop_gradient(y),
    lambda y, c: tf.identity(y),
    lambda y, c: tf.maximum(y, 0),
    lambda y, c: tf.maximum(y, c),
    lambda y, c: c + tf.maximum(y - c, 0),
    lambda y, c: c - tf.maximum(c - y, 0),
    lambda y, c: y + c,
    lambda y, c: (y + c) - c,
    lambda y, c: y * c,
    lambda y, c: y * (1 + 2**-7),
    lambda y, c: -y,
    lambda y, c: tf.abs(y),
    lambda y, c: tf.square(y),
    lambda y, c: 2 * y - tf.stop_gradient(y),
    lambda y, c: y + tf.square(y - tf.stop_gradient(y)),
    lambda y, c: y**c,
    lambda y, c: (1 - y) ** 0.5,
    lambda y, c: y * y * y * y,
]


class Changed:
    """Runs each op of a formula, and changes the one at a position that is drawn from `seed`."""

    def __init__(self, seed, length):
        random = np.random.default_rng(seed)
        self.position, self.count = random.integers(length), itertools.count()
        self.swaps, self.binary = random.random() < 0.3, BINARY[random.integers(len(BINARY))]
        self.afterwards = AFTERWARDS[random.integers(len(AFTERWARDS))]
        self.number = float(random.choice([0.25, 0.5, 1, 2, 8]))

    def __call__(self, op, *args, **options):
        if next(self.count) != self.position:
            return op(*args, **options)
        if self.swaps and op in BINARY:
            return self.binary(*args)
        if self.swaps and op is tf.reduce_mean:
            return op(args[0], 0 if args[1] == -1 else -1, keepdims=True)
        return self.afterwards(op(*args, **options), self.number)


unchanged = lambda op, *args, **options: op(*args, **options)


def mean(do, x, axis):
    return do(tf.reduce_mean, x, axis, keepdims=True)


def rms_norm(do, x, gain, shift, axis):
    inverse = do(tf.math.rsqrt, do(tf.add, mean(do, do(tf.square, x), axis), 0.125))
    return do(tf.multiply, do(tf.multiply, x, inverse), gain)


def layer_norm(do, x, gain, shift, axis):
    average = mean(do, x, axis)
    variance = mean(do, do(tf.math.squared_difference, x, average), axis)
    scale = do(tf.multiply, do(tf.math.rsqrt, do(tf.add, variance, 0.125)), gain)
    return do(tf.add, do(tf.multiply, do(tf.subtract, x, average), scale), shift)


def one_pass_norm(do, x, gain, shift, axis):
    average = mean(do, x, axis)
    variance = do(tf.subtract, mean(do, do(tf.multiply, x, x), axis), do(tf.square, average))
    inverse = do(tf.math.rsqrt, do(tf.add, do(tf.maximum, variance, 0.0), 0.125))
    scale = do(tf.multiply, inverse, gain)
    offset = do(tf.subtract, shift, do(tf.multiply, average, scale))
    return do(tf.add, do(tf.multiply, x, scale), offset)


NORMS = {rms_norm: 6, layer_norm: 9, one_pass_norm: 13}  # With the number of their ops.


def both_orders(norm, make_do, axis, inputs, tape):
    def loss(x, gain, shift):
        wide = tf.cast(tf.cast(x, "float16"), "float32")
        return tf.sin(norm(make_do(), wide, gain, shift, axis)) * normal(4, 4, seed=1)

    def slopes(*xs):
        with tape() as recording:
            recording.watch(xs)
            target = loss(*xs)
        return recording.gradient(target, list(xs), unconnected_gradients="zero")

    with tape() as outer:
        outer.watch(inputs)
        first = slopes(*inputs)
        along = first[0] * normal(4, 4, seed=2)
    return [*first, outer.gradient(along, inputs[0], unconnected_gradients="zero")]


def norm_inputs(size):
    return [normal(4, 4) * size + size / 4, 1 + normal(4, seed=3) / 4, normal(4, seed=4)]


@pytest.mark.parametrize("axis", [0, -1])
def test_the_unchanged_norms_are_fused_and_right(axis):
    program = lambda xs, tape: [both_orders(n, lambda: unchanged, axis, xs, tape) for n in NORMS]
    for norm in NORMS:
        with noting_fusions() as fused:
            slope = lambda xs, n=norm: both_orders(n, lambda: unchanged, axis, xs, EMULATED)
            compiled(slope).get_concrete_function(norm_inputs(1))
        assert "Norm" in fused
    found = compiled(lambda xs: program(xs, EMULATED))(norm_inputs(1))
    assert_close(found, program(norm_inputs(1), STOCK_TAPE), 2e-3, 2e-3)


@pytest.mark.shortcut
def test_near_misses_of_norms(seed):
    drawn = [([*NORMS][i % 3], (0, -1)[i % 2], [seed, i]) for i in range(12)]

    def program(inputs):
        return [
            [
                both_orders(norm, lambda n=norm, k=key: Changed(k, NORMS[n]), axis, inputs, tape)
                for tape in (EMULATED, GENERAL)
            ]
            for norm, axis, key in drawn
        ]

    function, misses = compiled(program), set()
    for size in (0.1, 0.9, 4):
        for (norm, _, key), (fused, general) in zip(
            drawn, function(norm_inputs(size)), strict=True
        ):
            change = Changed(key, NORMS[norm])
            # With a stopped mean in its variance, a norm gets its true second derivative.
            orders = 3 if change.afterwards is AFTERWARDS[0] and norm is layer_norm else 4
            for ours, theirs in zip(map(array, fused[:orders]), map(array, general), strict=False):
                if np.isfinite(theirs).all():
                    limit = 1e-3 * np.abs(theirs).max() + 1e-4
                    if not np.abs(ours - theirs).max() <= limit:
                        misses.add((norm.__name__, *key, size))
    assert misses == set()


@pytest.mark.quick
def test_a_norm_that_only_shrinks_is_not_a_norm():
    def shrunk(x):
        x = tf.cast(tf.cast(x, "float16"), "float32")
        excess = tf.maximum(tf.reduce_mean(tf.square(x), -1, keepdims=True) - 1, 0)
        return x * tf.math.rsqrt(1 + excess) * [1, -2, 3, 0.5]

    slope = compiled(lambda x: gradient(shrunk, x, tape=EMULATED))
    assert_close(slope(tf.constant([0.9, -0.9, 0.9, 0.9])), [1, -2, 3, 0.5])


@pytest.mark.core
@pytest.mark.parametrize(
    "name", ["BatchNormalization", "LayerNormalization", "RMSNormalization", "GroupNormalization"]
)
def test_keras_norms_are_fused(name):
    if name == "RMSNormalization" and KERAS < (3, 11):
        pytest.skip("Keras computes it in half precision, and only float32 formulas are fused")
    layer = getattr(keras.layers, name)(
        **{"groups": 2} if "Group" in name else {}, dtype="mixed_float16"
    )
    layer.build((None, 3, 4))
    slope = lambda x: gradient(
        lambda x: layer(tf.cast(x, "float16"), training=True), x, tape=EMULATED
    )
    with noting_fusions() as fused:
        compiled(slope).get_concrete_function(tf.TensorSpec([None, 3, 4]))
    assert "Norm" in fused


def tanh_gelu(do, x):
    inner = do(tf.multiply, do(tf.add, x, do(tf.multiply, do(tf.pow, x, 3.0), 0.0625)), 0.75)
    return do(tf.multiply, do(tf.multiply, x, 0.5), do(tf.add, do(tf.tanh, inner), 1.0))


def erf_gelu(do, x):
    return do(tf.multiply, x, do(tf.math.erfc, do(tf.multiply, x, -0.75)))


def mish(do, x):
    return do(tf.multiply, x, do(tf.tanh, do(tf.math.softplus, x)))


def focal(do, x):
    doubt = do(tf.square, do(tf.add, do(tf.negative, do(tf.sigmoid, x)), 1.0))
    return do(tf.multiply, doubt, do(tf.math.softplus, do(tf.negative, x)))


CURVES = {tanh_gelu: 8, erf_gelu: 3, mish: 3, focal: 7}
POINTS = np.array([-6e4, -100, -20, -5, -1.25, -0.375, 0.125, 0.625, 1.5, 3, 12, 100, 6e4])
# The ends are masked out, as padding is: nothing of theirs may reach the others.
COTANGENT = np.array([0, 1, 1, 1, 0.5, 1, 2, 1, 1, 0.5, 1, 1, 0])[:, None]


def slope_behind_a_product(curve, do, x, dtype, tape):
    def loss(x):
        y = tf.reshape(curve(do, tf.cast(x, dtype)), [-1, 1]) @ tf.ones([1, 1], dtype)
        return tf.cast(y, x.dtype) * COTANGENT

    with tape() as recording:
        recording.watch(x)
        target = loss(x)
    return recording.gradient(target, x, unconnected_gradients="zero")


@pytest.mark.parametrize("dtype", HALF, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("curve", CURVES)
def test_the_unchanged_activations_are_fused(curve, dtype):
    slope = lambda x: slope_behind_a_product(curve, unchanged, x, dtype, EMULATED)
    with noting_fusions() as fused:
        compiled(slope).get_concrete_function(tf.constant(POINTS, "float32"))
    assert "Curve" in fused


@pytest.mark.shortcut
@pytest.mark.parametrize("jit", [False, True])
def test_near_misses_of_activations(seed, jit):
    """The general path rounds more often, so a fused slope may be nearer to float64's."""
    dtype, misses = HALF[seed % 2], set()
    drawn = [([*CURVES][i % 4], [seed, i, jit]) for i in range(12)]
    x = tf.cast(tf.constant(POINTS, dtype), "float32")

    def slopes(x, dtype, tape):
        made = ((curve, Changed(key, CURVES[curve])) for curve, key in drawn)
        return [slope_behind_a_product(*each, x, dtype, tape) for each in made]

    found = compiled(lambda x: [slopes(x, dtype, tape) for tape in (EMULATED, GENERAL)], jit)(x)
    exact = slopes(tf.cast(x, "float64"), tf.float64, GENERAL)
    rounding = 2.0**-9 if dtype == tf.float16 else 2.0**-6
    for (curve, key), *each in zip(drawn, *found, exact, strict=True):
        fused, general, exact = map(array, each)
        with np.errstate(invalid="ignore"):
            gap = np.fmin(np.abs(fused - general), np.abs(fused - exact))
            limit = np.abs(general - exact) + rounding * np.abs(general) + 1e-5
            if np.any(np.isfinite(general) & np.isfinite(exact) & ~(gap <= limit)):
                misses.add((curve.__name__, *key))
    assert misses == set()


@pytest.mark.parametrize("jit", [False, True])
def test_a_root_of_a_saturated_gate(jit):
    def loss(x):
        x = tf.cast(x, "float16")
        return (1 - tf.sigmoid(x)) ** 0.5 * tf.math.softplus(-x)

    assert_close(
        compiled(lambda x: gradient(loss, x, tape=EMULATED), jit)(tf.constant([100.0])), [0]
    )


def test_a_number_that_an_outer_tape_watches_stays_in_the_derivative():
    def mixed(x, tape):
        def slope(number):
            half = tf.cast(number, "float16")
            gate = lambda x: tf.sigmoid(tf.cast(x, "float16") * half)
            norm = lambda x: rms_norm(
                unchanged, tf.cast(tf.cast(x, "float16"), "float32"), number, 0, -1
            )
            return tf.stack([gradient(f, x, tape=tape) for f in (gate, norm)])

        return gradient(slope, tf.constant(1.0), tape=tape)

    x = tf.constant([0.25, 0.5, 1.0])
    assert_close(compiled(lambda x: mixed(x, EMULATED))(x), mixed(x, STOCK_TAPE), 5e-3)


def test_tracing_again_and_again_leaves_nothing_in_tensorflows_registry():
    def trace():
        network = lambda x: tf.nn.gelu(tf.cast(x, "float16") @ tf.ones([2, 2], "float16"))
        compiled(lambda x: gradient(network, x, tape=EMULATED)).get_concrete_function(normal(2, 2))
        gc.collect()
        return len(ops._gradient_registry.list())

    first = trace()
    assert max(trace() for _ in range(3)) <= first
