"""`tf.nn.moments` with right second derivatives, which Keras's norms call.

Before TensorFlow 2.22 it stops the mean's gradient inside the variance. That gradient is zero, but
its own derivative isn't.
"""

from typing import Any

import tensorflow as tf

from mixedgrad._tf.patches import Patch
from mixedgrad._tf.private import private, version

_nn = private("tensorflow.python.ops.nn_impl", "moments")


def _moments(
    x: Any, axes: Any, shift: Any = None, name: str | None = None, keep_dims: bool | None = None
) -> tuple[tf.Tensor, ...]:
    with tf.name_scope(name or "moments"):
        x = tf.convert_to_tensor(x)
        wide = tf.cast(x, tf.float32) if x.dtype == tf.float16 else x
        mean = tf.reduce_mean(wide, axes, keepdims=True)
        variance = tf.reduce_mean(tf.math.squared_difference(wide, mean), axes, keepdims=True)
        results = (each if keep_dims else tf.squeeze(each, axes) for each in (mean, variance))
        return tuple(tf.cast(each, x.dtype) for each in results)


PATCHES = [Patch(_nn, "moments", lambda _: _moments)] if version() < (2, 22) else []
