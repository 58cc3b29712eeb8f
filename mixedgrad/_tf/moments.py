"""`tf.nn.moments` with right second derivatives, which Keras's norms call.

Before TensorFlow 2.22 it stops the mean's gradient inside the variance. That gradient is zero, but
its own derivative isn't. The patch serves code that runs under a tape, and `is_stopped_mean` the
graphs that were traced earlier or saved by such a TensorFlow.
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


def is_stopped_mean(op: tf.Operation) -> bool:
    """Only the names that `tf.nn.moments` gives its ops tell it from a user's `stop_gradient`."""
    if op.type != "StopGradient" or (mean := op.inputs[0].op).type != "Mean":
        return False
    scope = op.name.rpartition("/")[0]
    return mean.name == f"{scope}/mean" and any(
        variance.type == "Mean" and variance.name == f"{scope}/variance"
        for square in op.outputs[0].consumers()
        if square.type == "SquaredDifference" and square.inputs[0] is mean.inputs[0]
        for variance in square.outputs[0].consumers()
    )


PATCHES = [Patch(_nn, "moments", lambda _: _moments)] if version() < (2, 22) else []
