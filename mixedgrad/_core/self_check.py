"""On a TensorFlow newer than any that was tested, checks once that recording still works."""

import functools

import numpy as np
import tensorflow as tf

from mixedgrad._core.walk import Walk
from mixedgrad._tf import private


def _slope(x: tf.Variable) -> tf.Tensor:
    """4 + 2 + 5 at x = 2, through a variable, a called function and a custom gradient."""

    @tf.custom_gradient
    def steep(value: tf.Tensor) -> tuple[tf.Tensor, object]:
        return tf.identity(value), lambda cotangent: 5 * cotangent

    double = tf.function(lambda value: 2 * value, autograph=False)

    def total() -> list[tf.Tensor]:
        value = tf.convert_to_tensor(x)
        return [tf.raw_ops.Square(x=x) + double(value) + steep(value)]

    return Walk().vjp(total, [x])[1]([tf.constant(1.0)])[0]


@functools.cache
def _check() -> None:
    try:
        with tf.init_scope():
            x = tf.Variable(2.0, trainable=False)
            slopes = [_slope(x), tf.function(lambda: _slope(x), autograph=False)()]
            np.testing.assert_array_equal(slopes, [11, 11])
    except Exception as error:  # Changed internals can fail in any way at all.
        raise RuntimeError(private.unsupported("recording gradients no longer works")) from error


def require_working_tensorflow() -> None:
    if private.is_untested_version():
        _check()
