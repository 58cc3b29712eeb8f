"""float32 master copies of half-precision variables, so that small updates aren't rounded away."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._dtypes import HALF, fresh_master, saturated
from mixedgrad._tf import keras_internals
from mixedgrad._training.gradients import is_overwritten

Masters = Mapping[Any, keras.Variable]  # By the key that the inner optimizer has for a variable.


def needs_master(variable: Any) -> bool:
    return tf.as_dtype(variable.dtype) in HALF and not is_overwritten(variable)


def create(variable: Any, inner: keras.optimizers.Optimizer) -> keras.Variable:
    """A master that `inner` will treat as it would the variable: same name, path and constraint."""
    with tf.init_scope():
        # A variable that was made in this trace has no value yet. `in_step` then finds the change.
        value = tf.cast(variable, tf.float32)
        master = keras.Variable(
            value if value.shape == variable.shape else tf.zeros(variable.shape),
            trainable=False,
            name=variable.name.replace("/", "_").partition(":")[0],
        )
    keras_internals.stand_in_for(inner, master, variable)
    return master


def or_selves(
    masters: Masters, inner: keras.optimizers.Optimizer, variables: Sequence[Any]
) -> list[Any]:
    """What `inner` updates for each variable: its master, or itself."""
    return [masters.get(keras_internals.variable_key(inner, each), each) for each in variables]


@contextlib.contextmanager
def in_step(
    masters: Masters, inner: keras.optimizers.Optimizer, variables: Sequence[Any]
) -> Iterator[list[Any]]:
    """Yields `or_selves`, and afterwards rounds each master into its variable.

    A master is first reset wherever the variable was changed behind its back, as by `set_weights`.
    """
    updated = or_selves(masters, inner, variables)
    pairs = [pair for pair in zip(variables, updated, strict=True) if pair[0] is not pair[1]]
    for variable, master in pairs:
        master.assign(fresh_master(variable, master))
    yield updated
    for variable, master in pairs:
        variable.assign(saturated(master, variable.dtype))
