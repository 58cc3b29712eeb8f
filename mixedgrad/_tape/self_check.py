"""On a TensorFlow or a Keras newer than any that was tested, checks once that recording works."""

import functools

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._record.pruning import prune
from mixedgrad._record.record import Record
from mixedgrad._tape import listening
from mixedgrad._tape.walk import Walk
from mixedgrad._tf import keras_internals, private
from mixedgrad._tf.runtime import key_of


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


def _check_keras() -> None:
    """A mixed-precision layer's ops know their layer, and lead to the variable that it holds."""
    layer = keras.layers.Dense(
        1, use_bias=False, kernel_initializer="ones", dtype="mixed_bfloat16", name="self_check"
    )
    layer.build((1, 1))
    handle = keras_internals.stored_value(layer.kernel).handle
    walk = Walk()
    record = Record(walk, watch_accessed=True)
    with listening.recording(record):
        y = layer(tf.constant([[3.0]]))
    nodes, seeds = record.snapshot().nodes, {key_of(y): tf.ones([1, 1])}
    steps = prune(nodes, seeds, [key_of(handle)])
    np.testing.assert_equal({node.layer for node in nodes}, {layer})
    np.testing.assert_array_equal(walk.run(steps, seeds.items(), [key_of(handle)]), [[[3]]])


@functools.cache
def _check() -> None:
    try:
        with tf.init_scope():
            x = tf.Variable(2.0, trainable=False)
            slopes = [_slope(x), tf.function(lambda: _slope(x), autograph=False)()]
            np.testing.assert_array_equal(slopes, [11, 11])
            _check_keras()
    except Exception as error:  # Changed internals can fail in any way at all.
        raise RuntimeError(private.unsupported("recording gradients no longer works")) from error


def require_working_tensorflow() -> None:
    if private.is_untested_version():
        _check()
