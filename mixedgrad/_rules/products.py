"""Products in which a zero wins over an inf or a NaN.

`where(vector == 0, 0, vector * slope)` has the right value, but loses its derivative by `vector` at
zero. These have every derivative of the plain product, on the stock tape too.
"""

from typing import Any

import tensorflow as tf


def guarded(vector: tf.Tensor, slope: Any) -> tf.Tensor:
    """`vector * slope`, and zero where `vector` is."""
    # TensorFlow's rule for the kernel forgets to conjugate, and a GPU has none for bfloat16.
    if vector.dtype.is_complex or vector.dtype == tf.bfloat16:
        product = vector * slope
        poisoned = tf.equal(vector, 0) & tf.not_equal(product, product)
        return tf.where(poisoned, tf.zeros([], vector.dtype), product)
    return tf.raw_ops.MulNoNan(x=slope, y=vector)


def guarded_both_ways(vector: tf.Tensor, slope: tf.Tensor) -> tf.Tensor:
    """`vector * slope`, and zero where either is."""
    return tf.where(tf.equal(slope, 0), guarded(slope, vector), guarded(vector, slope))
