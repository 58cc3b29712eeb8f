"""What the optimizer measures in a step's gradients before it uses them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._tf import graphs


def values_of(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _real(gradient: Any) -> tf.Tensor:
    values = widen(tf.convert_to_tensor(values_of(gradient)))
    return tf.abs(values) if values.dtype.is_complex else values


def merged(gradient: Any, variable: Any) -> Any:
    """Sums the slices that belong to one row, without which their norm isn't the gradient's."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    values = widen(gradient.values)
    if graphs.under_xla():  # Which needs every size in advance.
        return tf.math.unsorted_segment_sum(values, gradient.indices, variable.shape[0])
    rows, positions = tf.unique(gradient.indices)
    sums = tf.math.unsorted_segment_sum(values, positions, tf.size(rows))
    return tf.IndexedSlices(sums, rows, gradient.dense_shape)


def parts_of(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """Itself, and those inside a `MultiOptimizer`."""
    return [optimizer, *getattr(optimizer, "optimizers", ())]


def is_clipped_by(optimizer: keras.optimizers.Optimizer) -> bool:
    parts = parts_of(optimizer)
    return any(each.clipnorm or each.global_clipnorm or each.clipvalue for each in parts)


def is_overwritten(variable: Any) -> bool:
    """float8's scales travel as gradients, and replace their variables."""
    return getattr(variable, "overwrite_with_gradient", False)


class Health(NamedTuple):
    unusable: tf.Tensor
    worst: tf.Tensor  # The position of the variable whose gradient is most at fault.
    norm: Callable[[], tf.Tensor]


def _squared_norms(gradients: Sequence[Any]) -> tf.Tensor:
    squares = [tf.nn.l2_loss(_real(each)) for each in gradients]
    dtype = tf.float64 if any(each.dtype == tf.float64 for each in squares) else tf.float32
    return 2 * tf.stack([tf.cast(each, dtype) for each in squares] or [0.0])


def examine(grads: Sequence[Any], variables: Sequence[Any], *, values_are_clipped: bool) -> Health:
    """Finite isn't enough: a square that overflows ruins Adam's second moment, or a global norm."""
    positions = [index for index, each in enumerate(grads) if each is not None]
    present = [grads[index] for index in positions]
    squares = functools.cache(lambda: _squared_norms(present))
    if values_are_clipped and present:
        finite = [tf.reduce_all(tf.math.is_finite(_real(each))) for each in present]
        sizes = tf.where(tf.stack(finite), 0.0, float("inf"))
    else:
        sizes = squares()
    worst = tf.argmax(tf.where(tf.math.is_nan(sizes), tf.cast(float("inf"), sizes.dtype), sizes))

    def norm() -> tf.Tensor:
        counted = [float(not is_overwritten(variables[index])) for index in positions]
        return tf.sqrt(tf.reduce_sum(squares() * (counted or [0.0])))

    unusable = ~tf.math.is_finite(tf.reduce_sum(sizes))
    return Health(unusable, tf.gather(tf.constant(positions or [0], tf.int64), worst), norm)


def peak(gradients: Sequence[Any]) -> tf.Tensor:
    peaks = [tf.cast(tf.reduce_max(tf.abs(_real(each))), tf.float32) for each in gradients]
    return tf.reduce_max(peaks)
