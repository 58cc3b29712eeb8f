"""Updating bfloat16 variables with no master copy: in float32, and rounded at random.

Rounding to nearest loses every change below half a unit in the last place. Rounding up with the
probability that leaves the mean unchanged loses none on average. The random bits depend only on
the step count and on the place, so they need no state, and are the same on every replica.
"""

import collections
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._notices import warn_once
from mixedgrad._shapes import as_vector, shape_of
from mixedgrad._tf import distribution, graphs, keras_internals, views
from mixedgrad._training.gradients import is_overwritten, parts_of

_LARGEST = float(tf.bfloat16.max)


def is_rounded(variable: Any) -> bool:
    return tf.as_dtype(variable.dtype) == tf.bfloat16 and not is_overwritten(variable)


def require_suitable(variables: Sequence[Any]) -> None:
    for variable in variables:
        if tf.as_dtype(variable.dtype) == tf.float16 and not is_overwritten(variable):
            raise ValueError(
                "master_weights=False needs bfloat16 variables. Received: the float16 variable "
                f"{getattr(variable, 'path', variable.name)}. float16 has no number between 0 and "
                "6e-8, so a slot that holds squared gradients would be mostly zeros. Use the "
                "'bfloat16' policy, or keep master_weights=True."
            )
    if not any(map(is_rounded, variables)):
        warn_once(
            "master_weights=False saves nothing here, since no variable is bfloat16. Build the "
            "model under the 'bfloat16' policy: 'mixed_bfloat16' keeps its variables in float32."
        )


def _mixed(bits: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finalizer: each bit of the input flips about half of the result's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ tf.bitwise.right_shift(bits, shift)) * factor
    return bits ^ tf.bitwise.right_shift(bits, 16)


def _random_bits(shape: Any, step: tf.Tensor, salt: int) -> tf.Tensor:
    if not graphs.under_xla() or tf.is_tensor(shape):
        seed = tf.stack([tf.cast(step, tf.int64), salt])
        return tf.random.stateless_uniform(
            as_vector(shape), seed, None, None, tf.uint32, alg="philox"
        )
    # XLA fuses a hash into the update's kernel. Its own generator would write the bits to memory.
    key = _mixed(_mixed(tf.cast(step, tf.uint32)) + salt)
    for axis, length in enumerate(shape):
        stride = math.prod(shape[axis + 1 :]) * 0x9E3779B9 % 2**32
        places = tf.reshape(tf.range(length), [-1] + [1] * (len(shape) - axis - 1))
        key = key + tf.cast(places, tf.uint32) * stride
    return _mixed(key)


def stochastically_rounded(x: tf.Tensor, step: tf.Tensor, salt: int) -> tf.Tensor:
    """One of the two bfloat16 neighbours of each float32 value, with that value as its mean."""
    noise = tf.bitwise.right_shift(_random_bits(shape_of(x), step, salt), 16)
    bits = tf.bitcast(tf.clip_by_value(x, -_LARGEST, _LARGEST), tf.uint32)
    rounded = tf.bitcast((bits + noise) & 0xFFFF0000, tf.float32)
    return tf.cast(tf.where(tf.math.is_finite(x), rounded, x), tf.bfloat16)


def _rounder(step: tf.Tensor, name: str) -> views.Narrow:
    writes: collections.Counter[int] = collections.Counter()

    def narrow(x: tf.Tensor) -> tf.Tensor:
        replica = distribution.replica_index()
        writes[replica] += 1
        return stochastically_rounded(x, step, zlib.crc32(f"{name} {writes[replica]}".encode()))

    return narrow


def apply(
    inner: keras.optimizers.Optimizer,
    apply_inner: Callable[[Sequence[Any], Sequence[Any]], Any],
    grads: Sequence[Any],
    variables: Sequence[Any],
) -> None:
    """Runs an update to which the bfloat16 weights and slots look like float32 ones."""
    step = tf.convert_to_tensor(keras_internals.raw_iterations(inner))
    built = enumerate(keras_internals.built_variables(inner))
    rounded = [(v, _rounder(step, f"weight {index}")) for index, v in built if is_rounded(v)]
    weights = {id(variable): views.stand_in(variable, narrow) for variable, narrow in rounded}
    # The caller may hold a weight as Keras's variable, or as TensorFlow's.
    by_key = {keras_internals.variable_key(inner, each): each for each in weights.values()}
    seen = [by_key.get(keras_internals.variable_key(inner, v), v) for v in variables]
    slots = [
        (v, _rounder(step, f"slot {i}")) for i, v in enumerate(inner.variables) if is_rounded(v)
    ]
    with views.seen_by(parts_of(inner), weights, slots):
        apply_inner(list(map(widen, grads)), seen)


def compact(gradient: Any, variable: Any) -> Any:
    """XLA stores what enters a branch, and a float32 gradient would be as large as Adam's slots."""
    fits = graphs.under_xla() and isinstance(gradient, tf.Tensor) and is_rounded(variable)
    return tf.cast(gradient, tf.bfloat16) if fits else gradient
