"""float32 master copies of half-precision variables, so that small updates aren't rounded away."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._dtypes import HALF
from mixedgrad._tf import keras_internals
from mixedgrad._training.gradients import is_overwritten


def needs_master(variable: Any) -> bool:
    return tf.as_dtype(variable.dtype) in HALF and not is_overwritten(variable)


def create(variable: Any, inner: keras.optimizers.Optimizer) -> keras.Variable:
    """A master that `inner` will treat as it would the variable: same name, path and constraint."""
    with tf.init_scope():
        master = keras.Variable(
            tf.cast(variable, tf.float32),
            trainable=False,
            name=variable.name.replace("/", "_").partition(":")[0],
        )
    keras_internals.stand_in_for(inner, master, variable)
    return master


def _in_dtype_of(variable: Any, master: keras.Variable) -> tf.Tensor:
    dtype = tf.as_dtype(variable.dtype)
    largest = float(dtype.max)
    return tf.cast(tf.clip_by_value(master, -largest, largest), dtype)


def refresh(pairs: Sequence[tuple[Any, keras.Variable]]) -> None:
    """Resets masters wherever the variable was changed behind their back, as by `set_weights`."""
    for variable, master in pairs:
        current = tf.convert_to_tensor(variable)
        fresh = tf.equal(_in_dtype_of(variable, master), current)
        master.assign(tf.where(fresh, master, tf.cast(current, tf.float32)))


def publish(pairs: Sequence[tuple[Any, keras.Variable]]) -> None:
    for variable, master in pairs:
        variable.assign(_in_dtype_of(variable, master))
