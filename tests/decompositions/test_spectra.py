"""Smooth functions of a decomposition at repeated values, against differences of SciPy's."""

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import tensorflow as tf

import mixedgrad as mg
from tests.support import STOCK_TAPE, array, assert_close, gradient, relative_error

la = tf.linalg
RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(5, 4))


def with_singular_values(values, shape, seed=0):
    u, v = (scipy.stats.ortho_group.rvs(n, random_state=seed + i) for i, n in enumerate(shape))
    return u[:, : len(values)] * values @ v[:, : len(values)].T


def with_eigenvalues(values):
    q = scipy.stats.ortho_group.rvs(len(values), random_state=0)
    return q * values @ q.T


def polar(a):
    _, u, v = la.svd(a)
    return tf.matmul(u, v, adjoint_b=True)


def rebuilt(a):
    s, u, v = la.svd(a)
    return u @ la.diag(s) @ la.adjoint(v)


def least_squares(a):
    s, u, v = la.svd(a)
    b = tf.constant(DATA[: a.shape[0]], a.dtype)
    return v @ (tf.matmul(u, b, adjoint_a=True) / s[:, None])


def of_eigenvalues(function):
    def apply(a):
        values, vectors = la.eigh((a + la.adjoint(a)) / 2)
        return tf.einsum(
            "...ik,...k,...jk->...ij", vectors, function(values), tf.math.conj(vectors)
        )

    return apply


def whitened(a):
    values, vectors = la.eigh((a + la.adjoint(a)) / 2)
    data = tf.constant(DATA, a.dtype) + a[0]
    return (data @ vectors * tf.math.rsqrt(values)) @ tf.transpose(vectors)


symmetric = lambda a: (a + a.conj().T) / 2
OF_SVD = {
    "polar factor": (polar, lambda a: scipy.linalg.polar(a)[0]),
    "pseudo-inverse": (la.pinv, np.linalg.pinv),
    "the matrix itself": (rebuilt, lambda a: a),
    "least squares": (least_squares, lambda a: np.linalg.pinv(a) @ DATA[: len(a)]),
    "nuclear norm": (
        lambda a: tf.reduce_sum(la.svd(a, compute_uv=False)),
        lambda a: np.linalg.norm(a, "nuc"),
    ),
}
OF_EIGH = {
    "root": (of_eigenvalues(tf.sqrt), lambda a: scipy.linalg.sqrtm(symmetric(a))),
    "exponential": (of_eigenvalues(tf.exp), lambda a: scipy.linalg.expm(symmetric(a))),
    "whitening": (
        whitened,
        lambda a: (DATA + a[0]) @ np.linalg.inv(scipy.linalg.sqrtm(symmetric(a))),
    ),
}
SVD_POINTS = [
    np.eye(4),
    with_singular_values([2, 2, 1, 1], (4, 4)),
    with_singular_values([3, 1 + 1e-6, 1, 1 - 1e-9], (4, 4)),
    with_singular_values([4, 3, 2, 1], (4, 4)),
]
EIGH_POINTS = [np.eye(4), *map(with_eigenvalues, ([2, 2, 2, 1], [1, 1 + 1e-6, 2, 3], [1, 2, 3, 4]))]


def weights_for(shape):
    return np.random.default_rng(1).normal(size=shape)


def by_differences(function, a, step=1e-5):
    """Of the weighted sum of `function`'s real part."""
    loss = lambda a: np.sum(np.real(function(a) * weights_for(np.shape(function(a)))))
    units = np.eye(a.size).reshape(-1, *a.shape)
    along = lambda unit: [
        (loss(a + step * unit * e) - loss(a - step * unit * e)) / 2 for e in units
    ]
    slopes = np.array(along(1)) + (1j * np.array(along(1j)) if np.iscomplexobj(a) else 0)
    return slopes.reshape(a.shape) / step


def weighted(function):
    def loss(a):
        y = function(a)
        return tf.reduce_sum(tf.math.real(y * weights_for(y.shape)))

    return loss


@pytest.mark.core
@pytest.mark.quick
def test_the_polar_factor_of_the_identity(run):
    w = weights_for((3, 3))
    assert_close(run(mg.grad(weighted(polar)), tf.eye(3)), (w - w.T) / 2)
    assert not np.any(gradient(weighted(polar), tf.eye(3), tape=STOCK_TAPE))


@pytest.mark.each_once
@pytest.mark.parametrize(("dtype", "limit"), [("float64", 1e-6), ("float32", 1e-3)])
@pytest.mark.parametrize("name", [*OF_SVD, *OF_EIGH])
def test_at_repeated_close_and_distinct_values(run_without_xla, name, dtype, limit):
    ours, theirs = (OF_SVD | OF_EIGH)[name]
    slope = run_without_xla.compiled(mg.grad(weighted(ours)))
    for a in SVD_POINTS if name in OF_SVD else EIGH_POINTS:
        assert relative_error(slope(tf.constant(a, dtype)), by_differences(theirs, a)) < limit


@pytest.mark.parametrize("name", ["pseudo-inverse", "root"])
def test_under_xla_from_a_half_tensor(name):
    ours, theirs = (OF_SVD | OF_EIGH)[name]

    def slope(a):
        loss = lambda a: weighted(ours)(
            tf.cast(tf.cast(a, "float16") @ tf.eye(4, 4, [], "float16"), a.dtype)
        )
        return gradient(loss, a, tape=lambda: mg.GradientTape(kernels="emulated"))

    a = np.diag([2.0, 2, 1, 1])
    found = tf.function(slope, jit_compile=True, autograph=False)(tf.constant(a, "float32"))
    assert relative_error(found, by_differences(theirs, a)) < 1e-3


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
@pytest.mark.parametrize(
    ("name", "values"),
    [("polar factor", [2, 2, 2]), ("pseudo-inverse", [2, 1, 1]), ("the matrix itself", [1, 0, 0])],
)
def test_a_matrix_that_is_not_square(name, values, shape):
    (ours, theirs), a = OF_SVD[name], with_singular_values(values, shape)
    assert relative_error(mg.grad(weighted(ours))(a), by_differences(theirs, a)) < 1e-6


def test_a_pseudo_inverse_that_leaves_out_zero_singular_values(run_without_xla):
    a = with_singular_values([2, 2, 0, 0], (5, 4))
    found = run_without_xla(mg.grad(weighted(lambda a: la.pinv(a, 0.01))), tf.constant(a))
    assert relative_error(found, by_differences(lambda a: np.linalg.pinv(a, 0.01), a)) < 1e-6


@pytest.mark.parametrize("values", [[2, 2, 1], [3, 2, 1]])
def test_complex_matrices(values):
    u, v = scipy.stats.unitary_group.rvs(3, 2, random_state=0)
    for (ours, theirs), a in (
        (OF_SVD["polar factor"], u * values @ v),
        (OF_EIGH["exponential"], u * values @ u.conj().T),
    ):
        assert relative_error(mg.grad(weighted(ours))(a), by_differences(theirs, a)) < 1e-6


def test_a_large_orthogonal_matrix_in_float32():
    q, w = scipy.stats.ortho_group.rvs(128, random_state=0), weights_for((128, 128))
    found = mg.grad(weighted(la.pinv))(tf.constant(q, "float32"))
    assert relative_error(found, -q @ w @ q) < 1e-4


def test_whitening_by_a_covariance_of_low_rank_in_float32():
    x = RANDOM.normal(size=(8, 32))
    whiten = of_eigenvalues(lambda values: tf.math.rsqrt(values + 1e-3))
    expected = by_differences(
        lambda a: np.linalg.inv(scipy.linalg.sqrtm(symmetric(a) + 1e-3 * np.eye(32))),
        x.T @ x / 32,
        1e-7,
    )
    found = mg.grad(weighted(whiten))(tf.constant(x.T @ x / 32, "float32"))
    assert relative_error(found, expected) < 0.01


def test_jacobians_forward_mode_batches_and_called_functions(run_without_xla):
    a, v = tf.eye(3, dtype="float64"), tf.constant(weights_for((3, 3)))
    jacobian = -np.einsum("ik,lj->ijkl", np.eye(3), np.eye(3))
    for mode in ("reverse", "forward"):
        assert_close(run_without_xla(mg.jacobian(la.pinv, mode=mode), a), jacobian)
    assert_close(run_without_xla(lambda a: mg.jvp(la.pinv, [a], [v])[1], a), -v)
    called = tf.function(la.pinv, [tf.TensorSpec([None, None, None], "float64")], autograph=False)
    found = run_without_xla(mg.grad(lambda a: tf.reduce_sum(called(a) * v)), tf.stack([a, 2 * a]))
    assert_close(found, np.stack([-v, -v / 4]))


@pytest.mark.parametrize(
    "function",
    [lambda a: la.eigvalsh(a), lambda a: la.eigh(a)[0], lambda a: la.svd(a, compute_uv=False)],
)
def test_the_hessian_of_a_function_of_the_spectrum(run_without_xla, function):
    a, v = np.eye(3), symmetric(weights_for((3, 3)))
    log_determinant = lambda a: tf.reduce_sum(tf.math.log(function((a + la.adjoint(a)) / 2)))
    assert_close(
        run_without_xla(lambda a: mg.hvp(log_determinant, [a], [v])[0], tf.constant(a)), -v
    )


def test_a_vector_whose_own_value_is_simple():
    top = lambda a: la.eigh((a + la.adjoint(a)) / 2)[1][:, -1] ** 2
    a = with_eigenvalues([1, 1, 1, 3])
    expected = by_differences(lambda a: np.linalg.eigh(symmetric(a))[1][:, -1] ** 2, a)
    assert relative_error(mg.grad(weighted(top))(a), expected) < 1e-6


def from_two_decompositions(a):
    vectors = la.eigh(a)[1]
    return vectors * tf.sqrt(la.eigvalsh(2 * a)) @ tf.transpose(vectors)


def combined_by_the_caller(a):
    s, u, v = tf.function(la.svd, autograph=False)(a)
    return tf.matmul(v / s, u, adjoint_b=True)


def through_a_custom_gradient(a):
    s, u, v = la.svd(a)
    inverse = tf.custom_gradient(lambda s: (1 / s, lambda dy: -dy / s**2))
    return tf.matmul(v * inverse(s), u, adjoint_b=True)


@pytest.mark.each_once
@pytest.mark.parametrize(
    "function",
    [
        lambda a: la.svd(a)[1],
        lambda a: la.trace(la.eigh(a)[1]),
        lambda a: la.eigh(a)[1] ** 2,
        lambda a: polar(a * [1, 0, 0]),
        lambda a: tf.math.real(la.eig(a)[1]),
        from_two_decompositions,
        combined_by_the_caller,
        through_a_custom_gradient,
        mg.grad(weighted(la.pinv)),
    ],
)
def test_what_has_no_gradient_or_cannot_be_proved_is_not_finite(run_without_xla, function):
    slope = run_without_xla.compiled(mg.grad(weighted(function)))
    assert not np.isfinite(array(slope(tf.eye(3, dtype="float64")))).all()


def test_a_second_derivative_at_close_values_is_not_finite():
    a = with_singular_values([2, 1 + 1e-9, 1], (3, 3))
    assert not np.isfinite(mg.grad(weighted(mg.grad(weighted(la.pinv))))(a)).all()
