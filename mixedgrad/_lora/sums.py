"""A frozen weight's term and its adapters' term, added before the result is rounded.

A pretrained weight lies on the half dtype's grid, and so does any rounded result. Whatever is added
to either is rounded away while it is under half a step, as an early update is.
"""

import math
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import HALF, widen
from mixedgrad._tf import xla

_ALIGNMENT = 8  # A GPU's fastest products need lengths that this divides.
_FRACTION_BITS = {tf.bfloat16: 7, tf.float16: 10}
# Multiples of these two by a row and a column fill [0, _PERIOD) evenly: they are its fractions
# 1/g and 1/g², where g³ = g + 1.
_PERIOD, _BY_ROW, _BY_COLUMN = 2**15, 24735, 18673


def product(x: tf.Tensor, kernel: tf.Tensor, hidden: tf.Tensor, up: tf.Tensor) -> tf.Tensor:
    """`x @ kernel + hidden @ up`, rounded once. The gradient by `kernel` is a product by itself."""
    if x.dtype not in HALF:
        return x @ kernel + hidden @ up
    if xla.is_available():
        axes: Any = ([x.shape.rank - 1], [0]), ([], [])
        frozen, change = (
            xla.float32_product(x, kernel, *axes),
            xla.float32_product(hidden, up, *axes),
        )
        return tf.cast(frozen + change, x.dtype)
    # One product rounds once on any device. The adapters come first, for a kernel that adds in
    # half precision.
    spare, fixed = -up.shape[0] % _ALIGNMENT, tf.stop_gradient(up)
    left = [tf.pad(hidden, [*[[0, 0]] * (x.shape.rank - 1), [0, spare]]) if spare else hidden, x]
    right = [tf.pad(fixed, [[0, spare], [0, 0]]) if spare else fixed, kernel]
    # The last term is zero. It gives `up` its derivatives, which the joined kernel would share out
    # of a gradient as large as itself.
    return tf.concat(left, -1) @ tf.concat(right, 0) + hidden @ (up - fixed)


def rows(frozen: tf.Tensor, change: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """`frozen + change`, for the rows of a table at `indices`.

    No sum of products lies between the grid's points here, to be tipped over by a small change. So
    each entry has its own fixed threshold, and a change of a tenth of a step moves a tenth of them.
    """
    if frozen.dtype not in HALF:
        return frozen + change
    wide, change = widen(frozen), widen(change)
    exact, shift = wide + change, tf.stop_gradient(change)
    size = tf.stop_gradient(tf.maximum(tf.abs(wide), tf.abs(exact)))
    exponent = tf.floor(tf.math.log(tf.maximum(size, 2.0**-100)) / math.log(2))
    step = 2.0 ** (exponent - _FRACTION_BITS[frozen.dtype])
    row = tf.cast(indices % _PERIOD, tf.int32)[..., None]
    turns = row * _BY_ROW + tf.range(frozen.shape[-1]) % _PERIOD * _BY_COLUMN
    steps = tf.floor(tf.abs(shift) / step + tf.cast(turns % _PERIOD, tf.float32) / _PERIOD)
    return tf.cast(exact + (tf.sign(shift) * steps * step - shift), frozen.dtype)
