"""Networks with one op that may mix examples: Taylor and forward mode are right, or step aside."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import STOCK_TAPE, assert_close, gradient, normal

la, raw = tf.linalg, tf.raw_ops
N = 4  # Every axis has this length, so that no shape gives an op away.
MATRIX = normal(N, N, dtype=tf.float64, seed=5)
complex_of = lambda x: tf.complex(x, x * x)


def square_matrices(x, axis):
    """A batch of well-conditioned matrices along the first axis, or along the last but one."""
    return tf.transpose(x, [axis, 1 - axis, 2]) / 4 + 2 * tf.eye(N, dtype=x.dtype)


def on_matrices(function):
    return lambda x, a: tf.transpose(function(square_matrices(x, a ^ 1)), [a ^ 1, a, 2])


def swapped(function):
    """For an op along the last axis."""
    return lambda x, a: tf.experimental.numpy.swapaxes(
        function(tf.experimental.numpy.swapaxes(x, a, 2)), a, 2
    )


def along(axis, value, other):
    return [value if each == axis else other for each in range(3)]


def padded_by_a_gradient(x, axis):
    part = (*[slice(None)] * axis, slice(None, None, -1))
    return gradient(lambda z: z[part] * x, tf.zeros_like(x))


def custom(x, axis):
    flipped = tf.custom_gradient(
        lambda x: (tf.reverse(x, [axis]), lambda dy: tf.reverse(dy, [axis]))
    )
    return flipped(x)


# Each works along an axis of an (N, N, N) tensor. Along axis 0, it mixes the examples.
OPS = {
    "softmax": lambda x, a: tf.nn.softmax(x, a),
    "cumsum": lambda x, a: tf.cumsum(x, a),
    "cumprod": lambda x, a: tf.math.cumprod(x, a),
    "reverse": lambda x, a: tf.reverse(x, [a]),
    "roll": lambda x, a: tf.roll(x, 1, a),
    "centre": lambda x, a: x - tf.reduce_mean(x, a, keepdims=True),
    "maximum": lambda x, a: x * tf.reduce_max(x, a, keepdims=True),
    "gather": lambda x, a: tf.gather(x, [1, 0, 3, 3], axis=a),
    "stride": lambda x, a: x[(*[slice(None)] * a, slice(None, None, -1))],
    "slice and tile": lambda x, a: tf.tile(tf.slice(x, [0] * 3, along(a, 2, -1)), along(a, 2, 1)),
    "slice and pad": lambda x, a: tf.pad(
        tf.slice(x, along(a, 1, 0), along(a, 3, N)), along(a, [0, 1], [0, 0])
    ),
    "split and join": lambda x, a: tf.concat(tf.split(x, 2, a)[::-1], a),
    "unstack": lambda x, a: tf.stack(tf.unstack(x, axis=a)[::-1], a),
    "transpose": lambda x, a: tf.transpose(x, [0, 2, 1] if a else [1, 0, 2]),
    "reshape": lambda x, a: tf.reshape(
        tf.reverse(tf.reshape(x, [N, 2, 2, N] if a else [2, 2, N, N]), [1]), x.shape
    ),
    "einsum": lambda x, a: tf.einsum("bjk,ij->bik" if a else "jbk,ij->ibk", x, MATRIX),
    "gram": lambda x, a: tf.einsum("bik,bjk->bij" if a else "ibk,jbk->ibj", x, x),
    "product": swapped(lambda x: x @ MATRIX),
    "fourier": swapped(lambda x: tf.math.real(tf.signal.fft(complex_of(x)))),
    "real fourier": swapped(lambda x: tf.signal.irfft(tf.signal.rfft(x) ** 2)),
    "sort": lambda x, a: tf.sort(x, a),
    "sequences": lambda x, a: tf.reverse_sequence(x, [4, 3, 2, 1], a, 2),
    "inverse": on_matrices(la.inv),
    "solve": on_matrices(lambda m: la.solve(m, tf.ones_like(m))),
    "band": on_matrices(lambda m: la.band_part(m @ m, 0, -1)),
    "diagonal": on_matrices(
        lambda m: la.set_diag(la.diag(la.diag_part(m)[:, ::-1]) + m, m[..., 0, :])
    ),
    "a slice's gradient": padded_by_a_gradient,
    "called": lambda x, a: tf.function(lambda x: tf.cumsum(x, a), autograph=False)(x),
    "custom gradient": custom,
}
# These have no rule for the axis of examples, so they take the general path along any axis.
UNKNOWN = {
    "sparse product": lambda x, a: tf.reshape(
        tf.sparse.sparse_dense_matmul(tf.sparse.from_dense(MATRIX), tf.reshape(x, [N, -1])), x.shape
    ),
    "segments": lambda x, a: tf.math.unsorted_segment_sum(x, [0, 0, 2, 3], N),
    "gather_nd": lambda x, a: tf.gather_nd(x, [[1], [1], [0], [2]]),
    "scatter": lambda x, a: tf.scatter_nd([[1], [1], [0], [2]], x, x.shape),
    "stitch": lambda x, a: tf.dynamic_stitch([[3, 1, 0, 2]], [x]),
    "l2 loss": lambda x, a: x * tf.nn.l2_loss(x) / 64,
}


def network(middle):
    def function(x):
        hidden = tf.sin(tf.reshape(x @ normal(2, N * N, dtype=x.dtype), [N, N, N]))
        return tf.reduce_sum(tf.sin(middle(hidden)) * MATRIX, [1, 2])[:, None]

    return function


def check(middle, *, mixes, run=lambda function, x: function(x), tape=STOCK_TAPE):
    function, x = network(middle), normal(N, 2, dtype=tf.float64, seed=6)

    def of_rows(rows):
        """These examples' derivatives, which may share a pass only if they don't mix."""
        slope = lambda x: gradient(lambda x: function(x)[rows], x, tape=tape)[rows]
        curves = [gradient(lambda x, j=j: slope(x)[:, j], x, tape=tape)[rows, j] for j in range(2)]
        return slope(x)[:, None], sum(curves)[:, None]

    parts = [of_rows(slice(b, b + 1)) for b in range(N)] if mixes else [of_rows(slice(N))]
    warns = pytest.warns(UserWarning, match="examples may interact")
    with warns if mixes else contextlib.nullcontext():
        found = run(lambda x: mg.derivatives(function, x, ("jacobian", "laplacian")), x)
    assert_close(found, [np.concatenate(each) for each in zip(*parts, strict=True)], 1e-7, 1e-9)


looping = pytest.mark.filterwarnings("ignore:mixedgrad can't vectorize")


@looping
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", OPS)
def test_an_op_along_the_examples_or_within_each(name, axis):
    # A gradient inside is differentiated twice, which the stock tape can't do for all of its ops.
    tape = mg.GradientTape if name == "a slice's gradient" else STOCK_TAPE
    check(lambda x: OPS[name](x, axis), mixes=axis == 0, tape=tape)


@looping
@pytest.mark.parametrize("name", UNKNOWN)
def test_an_op_that_is_not_known_takes_the_general_path(name):
    check(lambda x: UNKNOWN[name](x, 0), mixes=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_axes_that_a_graph_computes(axis):
    run = lambda function, x: tf.function(function, autograph=False)(x)
    check(lambda x: tf.nn.softmax(x, axis), mixes=axis == 0, run=run)


@pytest.mark.shortcut
@looping
def test_random_chains_of_ops(seed):
    random, table = np.random.default_rng(seed), OPS | UNKNOWN
    usable = [name for name in OPS if name != "a slice's gradient"]
    chain = [(name, 1) for name in random.choice(usable, 2)]
    mixes = seed % 3 != 0
    last = (random.choice([*usable, *UNKNOWN]), 0) if mixes else (random.choice(usable), 1)
    chain.insert(random.integers(3), last)

    def middle(x):
        for name, axis in chain:
            x = tf.sin(table[name](x, axis))
        return x

    run = lambda function, x: (tf.function(function, autograph=False) if seed % 2 else function)(x)
    check(middle, mixes=mixes, run=run)


@pytest.mark.quick
@looping
def test_a_sparse_product_over_the_batch(run_without_xla):
    matrix = tf.sparse.from_dense([[1.0, 1], [0, 1]])
    function = lambda x: tf.sin(tf.sparse.sparse_dense_matmul(matrix, x))
    with pytest.warns(UserWarning, match="may interact at SparseTensorDenseMatMul"):
        found = run_without_xla(
            lambda x: mg.derivatives(function, x, "laplacian"), tf.constant([[0.3], [1.0]])
        )
    assert_close(found, [[-np.sin(1.3)], [-np.sin(1)]])


def test_a_pooling_window_that_spans_examples_is_refused_in_forward_mode():
    def jacobian(x):
        with mg.GradientTape() as tape:
            tape.watch(x)
            y = raw.AvgPool(value=x, ksize=[2, 1, 1, 1], strides=[1] * 4, padding="SAME")
        return tape.batch_jacobian(y, x, mode="forward")

    with pytest.raises(ValueError, match="may interact at AvgPool"):
        tf.function(jacobian, jit_compile=True, autograph=False)(normal(2, 1, 1, 1))
