"""Three ways to find the step δ that minimizes |r + Jδ|² + δᵀDδ + 2uᵀδ, for a diagonal D.

D is each weight's L2 coefficient plus the damping. A system gives a `Solve` for each damping.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from mixedgrad._jacobians.linearization import Linearization
from mixedgrad._training.second_order import gram
from mixedgrad._training.second_order.searching import dot

Solve = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # From r and u to δ.

_WORKING_MATRICES = 3  # The damped matrix, its factor, and a sum's next term.
_MOST_GRADIENT_STEPS, _TOLERANCE = 250, 1e-4


def _inverse(matrix: tf.Tensor, added: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """Rounding can make a Gram matrix indefinite, so its diagonal is raised by about as much."""
    margin = 1 + 4 * math.sqrt(matrix.shape[0]) * 2.0**-52
    diagonal = tf.linalg.diag_part(matrix) * margin + added
    factor = tf.linalg.cholesky(tf.linalg.set_diag(matrix, diagonal))
    return lambda vector: tf.linalg.cholesky_solve(factor, vector[:, None])[:, 0]


class AmongWeights:
    """(JᵀJ + D) δ = -(Jᵀr + u). `scale` is the size of the curvature."""

    corrections = 8

    def __init__(self, jacobian: gram.Jacobian, l2: np.ndarray) -> None:
        self.jacobian, self._l2, self._gram = jacobian, l2, jacobian.gram_of_weights()
        self.scale = tf.linalg.trace(self._gram)

    def damped(self, damping: tf.Tensor) -> Solve:
        inverse = _inverse(self._gram, self._l2 + damping)
        return lambda r, u: -inverse(self.jacobian.transposed_times(r) + u)


class AmongResiduals:
    """(JD⁻¹Jᵀ + I) y = r - JD⁻¹u, and δ = -D⁻¹(u + Jᵀy), with a JJᵀ for each L2 coefficient."""

    corrections = 8

    def __init__(self, jacobian: gram.Jacobian, l2: np.ndarray) -> None:
        self.jacobian, self._l2 = jacobian, l2
        self._grams = {
            float(each): jacobian.gram_of_residuals(np.flatnonzero(l2 == each).astype(np.int32))
            for each in np.unique(l2)
        }
        self.scale = tf.add_n(list(map(tf.linalg.trace, self._grams.values())))

    def damped(self, damping: tf.Tensor) -> Solve:
        matrix = tf.add_n([each / (l2 + damping) for l2, each in self._grams.items()])
        inverse, diagonal = _inverse(matrix, 1), self._l2 + damping

        def solve(r: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
            y = inverse(r - self.jacobian.times(u / diagonal))
            return -(u + self.jacobian.transposed_times(y)) / diagonal

        return solve


class _Curvature(tf.linalg.LinearOperator):
    """JᵀJ + D, for TensorFlow's conjugate gradients."""

    def __init__(self, jacobian: gram.Jacobian, diagonal: tf.Tensor) -> None:
        super().__init__(tf.float64, is_self_adjoint=True, is_positive_definite=True)
        self._jacobian, self._diagonal = jacobian, diagonal

    def _shape(self) -> tf.TensorShape:
        return tf.TensorShape([self._jacobian.width] * 2)

    def _matmul(self, x: tf.Tensor, adjoint: bool = False, adjoint_arg: bool = False) -> tf.Tensor:
        vector = tf.reshape(x, [-1])
        product = self._jacobian.transposed_times(self._jacobian.times(vector))
        return (product + self._diagonal * vector)[:, None]


class MatrixFree:
    """The weights' system by conjugate gradients. A correction costs as much as the step."""

    corrections = 1

    def __init__(self, jacobian: gram.Jacobian, l2: np.ndarray, residuals: tf.Tensor) -> None:
        self.jacobian, self._l2 = jacobian, l2
        slope = jacobian.transposed_times(residuals)
        image = jacobian.times(slope)
        self.scale = tf.math.divide_no_nan(dot(image, image), dot(slope, slope))

    def damped(self, damping: tf.Tensor) -> Solve:
        curvature = _Curvature(self.jacobian, self._l2 + damping)

        def solve(r: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
            right = self.jacobian.transposed_times(r) + u
            return -tf.linalg.experimental.conjugate_gradient(
                curvature, right, tol=_TOLERANCE, max_iter=_MOST_GRADIENT_STEPS
            ).x

        return solve


System = AmongWeights | AmongResiduals | MatrixFree


def system_for(
    linear: Linearization, residuals: tf.Tensor, l2: np.ndarray, max_bytes: int
) -> System:
    """The smaller dense one, if its matrices leave a quarter of `max_bytes` for J."""
    height, width = gram.shape_of(linear)
    by_residuals = 8 * height**2 * (_WORKING_MATRICES + len(np.unique(l2)))
    by_weights = 8 * width**2 * (_WORKING_MATRICES + 1)
    size = min(by_residuals, by_weights)
    if size > 0.75 * max_bytes:
        return MatrixFree(gram.ImplicitJacobian(linear, max_bytes), l2, residuals)
    jacobian = gram.jacobian_within(linear, max_bytes - size)
    return AmongWeights(jacobian, l2) if size == by_weights else AmongResiduals(jacobian, l2)
