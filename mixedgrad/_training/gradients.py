"""What the optimizer measures in a step's gradients before it uses them."""

import bisect
import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._tf import graphs, xla

_WIDTHS = (256, 4096, 65536)
_PARTS = 4096  # A longer gradient is summed in this many parts first.
# So many rows of one length are summed apart, with no padding. And so many are stacked before they
# are summed, since one kernel for both is slow to compile.
_MANY = 32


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


def _padded(row: tf.Tensor, length: int) -> tf.Tensor:
    return row if row.shape[0] == length else tf.pad(row, [[0, length - row.shape[0]]])


def _row_of_squares(gradient: tf.Tensor) -> tf.Tensor:
    """A row with the sum of the gradient's squares, no longer than the last of `_WIDTHS`."""
    row = tf.square(gradient if gradient.shape.rank == 1 else tf.reshape(gradient, [-1]))
    if row.shape[0] <= _WIDTHS[-1]:
        return row
    turns = math.ceil(row.shape[0] / _PARTS)
    return tf.reduce_sum(tf.reshape(_padded(row, _PARTS * turns), [_PARTS, turns]), 1)


def _in_few_kernels(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
    """XLA would give each sum one or two kernels, so rows of like length are summed together."""
    rows, groups = list(map(_row_of_squares, gradients)), collections.defaultdict(list)
    counts = collections.Counter(row.shape[0] for row in rows)
    for position, (length,) in enumerate(row.shape for row in rows):
        is_common = counts[length] >= _MANY
        groups[is_common and length, bisect.bisect_left(_WIDTHS, length)].append(position)
    sums = []
    for own in groups.values():
        longest = max(rows[i].shape[0] for i in own)
        stacked = tf.stack([_padded(rows[i], longest) for i in own])
        sums.append(tf.reduce_sum(xla.stored(stacked) if len(own) >= _MANY else stacked, 1))
    # Stored, since XLA fails to compile a GPU kernel that computes a lone sum and appends it.
    joined = tf.concat(list(map(xla.stored, sums)), 0)
    return tf.gather(joined, np.argsort(np.concatenate(list(groups.values()))))


def _squared_norms(gradients: Sequence[Any]) -> tf.Tensor:
    real = list(map(_real, gradients)) or [tf.zeros([])]
    dtype = tf.float64 if any(each.dtype == tf.float64 for each in real) else tf.float32
    if graphs.under_xla() and all(x.dtype == dtype and x.shape.is_fully_defined() for x in real):
        return _in_few_kernels(real)
    return 2 * tf.stack([tf.cast(tf.nn.l2_loss(each), dtype) for each in real])


def laid_out(gradient: Any) -> Any:
    """cuDNN gives a filter's gradient in its own order, and XLA then copies each slot once more."""
    is_filter = isinstance(gradient, tf.Tensor) and (gradient.shape.rank or 0) >= 4
    return xla.in_row_major(gradient) if is_filter and xla.is_available() else gradient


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
