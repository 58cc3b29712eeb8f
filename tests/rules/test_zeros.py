"""A branch that wasn't taken never poisons a gradient, and a real inf or NaN is never hidden."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from mixedgrad._rules import example_axis, registry
from mixedgrad._tf import op_defs
from tests.support import HALF, STOCK_TAPE, array, assert_close, gradient

pytestmark = pytest.mark.quick

BAD = [np.nan, np.inf, -np.inf, 0.0, -1.0, 1.0, 1e30]
# These ops' slopes by their first inputs have no rule, or none at second order.
FIXED = {"Betainc": 2, "Igamma": 1, "Igammac": 1, "Polygamma": 1, "Zeta": 1}
CALLED = {"Silu": tf.nn.silu, "Tanh64": lambda x: tf.cast(tf.tanh(tf.cast(x, "float64")), x.dtype)}
ELEMENTWISE = sorted(
    name
    for name, entry in registry._entries.items()
    if entry.axis is example_axis.elementwise
    and name not in ("BroadcastTo", "Cast", "Select", "SelectV2", "AddN", "EnsureShape")
    and name not in ("Angle", "Complex", "ComplexAbs", "Conj", "Imag", "Real")
)


def of_one_tensor(name):
    if name in CALLED:
        return CALLED[name]
    count, fixed = len(op_defs.definition(name).input_arg), FIXED.get(name, 0)
    inputs = lambda x: [
        *[2 * tf.ones_like(x)] * fixed,
        *(x * (i + 1) for i in range(count - fixed)),
    ]
    return lambda x: op_defs.run(name, inputs(x), lambda attr: op_defs.default(name, attr))[0]


def masked_derivatives(function, x, orders):
    """Each order's derivative of `function`, which only the last element's branch takes."""
    taken = np.arange(x.shape[0]) == x.shape[0] - 1
    current, found = lambda x: tf.where(taken, function(x), 0), []
    for _ in range(orders):
        current = lambda x, f=current: mg.grad(lambda x: tf.reduce_sum(f(x)))(x)
        found.append(current(x))
    return found


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_zero_cotangent_gives_zero_through_every_elementwise_op(name):
    point = 1.4 if name == "Acosh" else 0.3
    function = of_one_tensor(name)
    poisoned = masked_derivatives(function, tf.constant([*BAD, point]), 3)
    clean = masked_derivatives(function, tf.constant([point] * (len(BAD) + 1)), 3)
    assert_close(poisoned, clean)
    assert not np.any(array(poisoned)[:, :-1])


def chain(x):
    return tf.tanh(tf.sigmoid(tf.math.log(x) * tf.sqrt(x)) / x) * tf.nn.gelu(x**0.5)


def test_nested_ops_in_a_dead_branch_to_third_order(run):
    x = tf.constant([*BAD, 0.3])
    found = run(lambda x: masked_derivatives(chain, x, 3), x)
    expected, current = [], chain
    for _ in range(3):
        current = lambda x, f=current: gradient(f, x, tape=STOCK_TAPE)
        expected.append(np.append(np.zeros(len(BAD)), current(tf.constant(0.3))))
    assert_close(found, expected, rtol=1e-4)


def test_the_guards_own_op_in_a_dead_branch(run):
    function = lambda x: tf.math.multiply_no_nan(tf.math.log(x), x)
    found = run(lambda x: masked_derivatives(function, x, 3), tf.constant([*BAD, 1.0]))
    assert_close(tf.stack(found), np.pad([[1], [1], [-1]], [[0, 0], [len(BAD), 0]]))


@pytest.mark.parametrize("dtype", HALF, ids=lambda dtype: dtype.name)
@pytest.mark.usefixtures("kernels")
def test_a_dead_branch_in_half_precision_behind_a_product(run, dtype):
    def function(x, count):
        live = tf.where(x > 0, tf.nn.gelu(tf.math.log(x)), 0) + tf.where(count > 0, x / count, 0)
        return live @ tf.ones([3, 1], dtype)

    x, count = tf.constant([[-1, 0, 1]], dtype), tf.zeros([], dtype)
    found = run(lambda x, count: gradient(lambda x: function(x, count), x), x, count)
    assert_close(found, [[0, 0, 0.5]], atol=0.01)


def test_softplus_by_hand_needs_no_second_where(run):
    softplus = lambda x: tf.where(x > 30, x, tf.math.log(1 + tf.exp(x)))
    x = tf.constant(100.0)
    assert_close(run(lambda x: [mg.grad(softplus)(x), mg.grad(mg.grad(softplus))(x)], x), [1, 0])


@pytest.mark.parametrize("rectify", [tf.nn.relu, tf.nn.relu6, lambda x: tf.maximum(x, 0)])
def test_an_infinite_slope_does_not_leak_into_a_rectifiers_flat_side(run, rectify):
    found = run(lambda x: gradient(lambda x: tf.sqrt(rectify(x)), x), tf.constant([-1.0, 4.0]))
    assert_close(found, [0, 0.25])


def test_a_cotangent_that_happens_to_be_zero_keeps_its_own_derivative(run):
    def derivatives(x, tape):
        first = lambda x: gradient(lambda x: tf.square(tf.math.log(x)), x)
        second = lambda x: gradient(first, x, tape=tape)
        return [second(x), gradient(second, x, tape=tape)]

    for outer in (mg.GradientTape, STOCK_TAPE):
        assert_close(run(lambda x, t=outer: derivatives(x, t), tf.constant(1.0)), [2, -6])


def test_the_second_derivative_of_a_polynomial_at_zero(run):
    polynomial = lambda x: tf.reduce_sum([1.0, 2, 3, 4] * x ** tf.range(4.0))
    assert_close(run(mg.grad(mg.grad(polynomial)), tf.constant(0.0)), 6)


def test_an_infinite_slope_stays_on_the_hessians_diagonal(run):
    hessian = run(mg.hessian(lambda x: tf.reduce_sum(tf.sqrt(tf.sqrt(x)))), tf.constant([0.0, 1]))
    assert not np.isfinite(hessian[0, 0])
    assert_close(tf.reshape(hessian, [-1])[1:], [0, 0, -3 / 16])


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (tf.sqrt, 0),
        (lambda x: tf.sqrt(2 * x), 0),
        (lambda x: tf.sqrt(x * x - 1), 1),
        (lambda x: tf.sqrt(tf.square(x)), np.nan),
        (tf.tanh, np.nan),
        (tf.nn.gelu, np.nan),
        (tf.reduce_max, np.nan),
        (lambda x: x * np.inf, 1),
        (lambda x: 0 * x * np.nan, 1),
    ],
)
def test_a_real_inf_or_nan_still_arrives(run, function, point):
    found = run(lambda x: gradient(function, x), tf.constant([point], "float32"))
    assert not np.isfinite(found).any()


def sparse_softmax(x):
    indices = tf.where(tf.ones(x.shape, "bool"))
    shares = tf.sparse.softmax(tf.SparseTensor(indices, tf.reshape(x, [-1]), x.shape))
    return tf.reshape(shares.values, x.shape)


def on_a_matrix(function):
    def apply(x):
        matrix = tf.reshape(x, [-1, 2, 2])
        return function(matrix + tf.linalg.adjoint(matrix) + [[4, 0], [0, 7]])

    return apply


BY_ROWS = {
    "softmax": tf.nn.softmax,
    "log_softmax": tf.nn.log_softmax,
    "logsumexp": lambda x: tf.reduce_logsumexp(x, -1),
    "cross entropy": lambda x: tf.nn.softmax_cross_entropy_with_logits(tf.eye(2, 4), x),
    "sparse cross entropy": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits([0, 1], x),
    "maximum": lambda x: tf.reduce_max(x, -1),
    "product": lambda x: tf.reduce_prod(x, -1),
    "running product": lambda x: tf.math.cumprod(x, -1),
    "running logsumexp": lambda x: tf.math.cumulative_logsumexp(x, -1),
    "length": lambda x: tf.math.reduce_euclidean_norm(x, -1),
    "unit length": lambda x: tf.math.l2_normalize(x, -1),
    "deviation": lambda x: tf.math.reduce_std(x, -1),
    "l2 loss": lambda x: tf.stack([tf.nn.l2_loss(row) for row in tf.unstack(x)]),
    "local response": lambda x: tf.nn.lrn(x[:, None, None]),
}
WITHOUT_XLA = {
    "sparse softmax": sparse_softmax,
    "determinant": on_a_matrix(tf.linalg.det),
    "log determinant": on_a_matrix(lambda m: tf.linalg.slogdet(m)[1]),
    "cholesky": on_a_matrix(tf.linalg.cholesky),
    "triangular solve": on_a_matrix(lambda m: tf.linalg.triangular_solve(m, m)),
    "qr": on_a_matrix(lambda m: tf.linalg.qr(m)[1]),
    "singular values": on_a_matrix(lambda m: tf.linalg.svd(m, compute_uv=False)),
    "singular vectors": on_a_matrix(lambda m: tf.linalg.svd(m)[1] ** 2),
}


def test_an_unused_row_gets_zero_through_ops_that_work_by_rows(run):
    table = BY_ROWS | (WITHOUT_XLA if run.mode != "xla" else {})

    def derivatives(function, x, offset):
        slope = lambda x: gradient(lambda x: tf.sin(function(x + offset)[0]), x)
        return [slope(x), gradient(lambda x: tf.square(slope(x)), x)]

    program = run.compiled(lambda *xs: {name: derivatives(f, *xs) for name, f in table.items()})
    x = tf.constant([[0.5, -0.25, 1, 0.75]] * 2)
    clean = program(x, tf.zeros([2, 1]))
    for bad in (-np.inf, np.inf, np.nan):
        found = program(x, tf.constant([[0], [bad]]))
        assert [n for n in table if not np.allclose(found[n], clean[n], 1e-5, 1e-6)] == []
    assert not any(np.any(array(each)[:, 1]) for each in clean.values())


def test_a_row_that_is_masked_throughout(run):
    function = lambda x: tf.nn.softmax(x + np.array([[0, 0], [-np.inf, -np.inf]]))[0, 0]
    assert_close(run(mg.grad(function), tf.zeros([2, 2])), [[0.25, -0.25], [0, 0]])


@pytest.mark.parametrize("dtype", HALF, ids=lambda dtype: dtype.name)
def test_an_unused_row_in_a_half_softmax_and_a_fused_norm(run, dtype):
    norm = keras.layers.LayerNormalization(dtype=f"mixed_{dtype.name}")
    norm.build((2, 4))

    def slopes(x, offset):
        def loss(x, *_):
            rows = tf.cast(x + offset, dtype)
            both = tf.concat([tf.nn.softmax(rows), norm(rows)], 0)
            return tf.cast(both @ tf.constant([[1], [2], [4], [8]], dtype), "float32")[::2]

        return gradient(loss, x, *norm.weights, tape=lambda: mg.GradientTape(kernels="emulated"))

    x, program = tf.constant([[0.5, -0.25, 1, 0.75]] * 2), run.compiled(slopes)
    assert_close(program(x, tf.constant([[0], [-np.inf]])), program(x, tf.zeros([2, 1])))


def test_a_used_row_keeps_its_nan(run):
    found = run(lambda x: gradient(lambda x: tf.nn.softmax(x)[:, 0], x), tf.fill([1, 2], -np.inf))
    assert np.isnan(found).all()


def test_an_infinite_slope_off_the_diagonal_stays_out_of_a_divergence(run):
    field = lambda x: tf.stack([x[:, 0] + tf.sqrt(x[:, 1]), x[:, 1]], 1)
    assert_close(
        run(lambda x: mg.derivatives(field, x, "divergence"), tf.constant([[1.0, 0]])), [2]
    )


NORMS = {
    "square": lambda g: tf.sqrt(tf.reduce_sum(tf.square(g), 1)),
    "product": lambda g: tf.sqrt(tf.reduce_sum(g * g, 1)),
    "power": lambda g: tf.reduce_sum(g**2, 1) ** 0.5,
    "tf.norm": lambda g: tf.norm(g, axis=1),
    "kernel": lambda g: tf.math.reduce_euclidean_norm(g, 1),
    "einsum": lambda g: tf.sqrt(tf.einsum("bi,bi->b", g, g)),
    "dot": lambda g: tf.sqrt(g[:, None] @ g[..., None])[:, 0, 0],
    "gram": lambda g: tf.sqrt(tf.linalg.diag_part(tf.matmul(g, g, transpose_b=True))),
    "l2_loss": lambda g: tf.stack([tf.sqrt(2 * tf.nn.l2_loss(row)) for row in tf.unstack(g)]),
}


def test_a_norm_has_a_slope_of_zero_at_zero(run):
    """A gradient penalty as people write it, with one example whose units are all off."""
    x = tf.constant([[1.0, 1], [-1, -1]])

    def penalty(norm, w):
        slopes = mg.grad(lambda x: tf.reduce_sum(tf.nn.relu(x @ w)))(x)
        return tf.reduce_mean((norm(slopes) - 1) ** 2)

    every = lambda w: {name: mg.grad(penalty, 1)(norm, w) for name, norm in NORMS.items()}
    for found in run(every, tf.constant([[1.0], [2]])).values():
        assert_close(found, (1 - 5**-0.5) * np.array([[1], [2]]))


def test_the_root_of_a_product_of_orthogonal_vectors_stays_steep(run):
    root = lambda a: tf.sqrt(tf.einsum("i,i->", a, tf.constant([0.0, 1])))
    assert np.isposinf(run(mg.grad(root), tf.constant([1.0, 0]))[1])


def test_the_norm_of_a_fused_half_activation_has_a_slope_of_zero_at_zero():
    size = lambda x: tf.sqrt(tf.reduce_sum(tf.square(tf.tanh(x)), 1))
    tape = lambda: mg.GradientTape(kernels="emulated")
    slopes = tf.function(lambda x: gradient(size, x, tape=tape), jit_compile=True)
    found = slopes(tf.constant([[0, 0], [0.5, 0]], "bfloat16"))
    assert_close(found, [[0, 0], [1 - np.tanh(0.5) ** 2, 0]], 0.01)
