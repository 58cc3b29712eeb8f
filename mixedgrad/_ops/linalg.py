"""Linear algebra beyond products. TensorFlow's rules serve for the rest."""

from typing import Any

import tensorflow as tf

from mixedgrad._rules.linear import multilinear
from mixedgrad._rules.op import Op
from mixedgrad._rules.registry import Saves, Takes, register, rule
from mixedgrad._rules.stock import stock_in_float32
from mixedgrad._rules.walker import Adjoint

register("Cross", saves=Saves.INPUTS, forward=multilinear)


@rule("Lu", takes=Takes.OPTIONAL, saves=Saves.OUTPUTS)
def _lu(op: Op, cotangent: tf.Tensor, _: None) -> list[Adjoint]:
    """From d(PA) = dL U + L dU, with a unit diagonal in L."""
    factors, order = op.widened([cotangent]).outputs

    def upper(matrix: tf.Tensor) -> tf.Tensor:
        return tf.linalg.band_part(matrix, 0, -1)

    def below(matrix: tf.Tensor) -> tf.Tensor:
        return matrix - upper(matrix)

    left = below(factors) + tf.eye(tf.shape(factors)[-1], dtype=factors.dtype)
    inner = below(tf.matmul(left, below(cotangent), adjoint_a=True))
    inner += upper(tf.matmul(upper(cotangent), upper(factors), adjoint_b=True))
    solved = tf.linalg.adjoint(tf.linalg.triangular_solve(left, inner, adjoint=True))
    rows = tf.linalg.adjoint(tf.linalg.triangular_solve(upper(factors), solved, lower=False))
    return [tf.gather(rows, tf.argsort(order), axis=-2, batch_dims=order.shape.rank - 1)]


# For complex matrices, TensorFlow's rules for these three lack a conjugate or the phase.
@rule("MatrixDeterminant")
def _determinant(op: Op, cotangent: tf.Tensor) -> Any:
    if not cotangent.dtype.is_complex:
        return stock_in_float32(op, cotangent)
    factor = cotangent * tf.math.conj(op.outputs[0])
    return factor[..., None, None] * tf.linalg.inv(op.inputs[0], adjoint=True)


@rule("LogMatrixDeterminant")
def _log_determinant(op: Op, by_sign: tf.Tensor, by_logarithm: tf.Tensor) -> Any:
    if not by_sign.dtype.is_complex:
        return stock_in_float32(op, by_sign, by_logarithm)
    by_phase = tf.math.imag(by_sign * tf.math.conj(op.outputs[0]))
    factor = tf.complex(tf.math.real(by_logarithm), by_phase)
    return factor[..., None, None] * tf.linalg.inv(op.inputs[0], adjoint=True)


@rule("MatrixSquareRoot")
def _square_root(op: Op, cotangent: tf.Tensor) -> tf.Tensor:
    return tf.math.conj(stock_in_float32(op, tf.math.conj(cotangent)))
