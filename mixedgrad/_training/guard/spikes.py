"""Telling a spike in the gradients' norm from its usual ups and downs.

The typical norm is the upper decile of the last applied steps' norms. A median would be too low:
late in training most batches have almost no gradient, and an ordinary hard one has many times that.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from mixedgrad._tf.distribution import read, write

_WINDOW = 100
_WARM_UP = 10
# The pressure counts recent spikes: each adds 1, and each applied step takes `_RELIEF` off. Each
# unit above `_PATIENCE` multiplies the limit by `_GROWTH`, so that a lasting rise is accepted.
_PATIENCE, _RELIEF, _GROWTH = 8.0, 0.25, 4.0

STATE = ("recent_norms", "spike_pressure")


class Spikes:
    """The recent norms of one optimizer, newest first. A zero is an empty place."""

    def __init__(self, add_variable: Callable[[str, tuple[int, ...]], keras.Variable]) -> None:
        self.recent, self.pressure = map(add_variable, STATE, [(_WINDOW,), ()])
        self.state = dict(zip(STATE, (self.recent, self.pressure), strict=True))
        self.last_norm = add_variable("gradient_norm", ())

    def _typical(self) -> tf.Tensor:
        """Infinite during the warm-up. Never the largest, which may be a spike of that time."""
        recent = read(self.recent)
        seen = tf.math.count_nonzero(recent, dtype=tf.int32)
        largest = tf.math.top_k(recent, _WINDOW // 10 + 1).values
        return tf.where(seen < _WARM_UP, float("inf"), tf.gather(largest, seen // 10))

    def judge(self, norm: tf.Tensor, factor: float, usable: tf.Tensor) -> tf.Tensor:
        """Whether a `usable` step is a spike. If it isn't, its norm is remembered."""
        norm = tf.cast(norm, tf.float32)
        write(self.last_norm, norm)
        norm = tf.minimum(norm, tf.float32.max)
        typical, pressure, recent = self._typical(), read(self.pressure), read(self.recent)
        spike = usable & (norm > factor * typical * _GROWTH ** tf.nn.relu(pressure - _PATIENCE))
        applied = usable & ~spike
        # A change that has outlasted the patience is the new normal at once.
        adopted = applied & (norm > factor * typical)
        recent = tf.where(adopted, tf.sign(recent) * norm, recent)
        shifted = tf.concat([[norm], recent[:-1]], 0)
        write(self.recent, tf.where(applied & (norm > 0), shifted, recent))
        write(self.pressure, tf.where(adopted, 0.0, pressure))
        return spike

    def count(self, *, applied: tf.Tensor, spiked: tf.Tensor) -> None:
        change = tf.cast(spiked, tf.float32) - _RELIEF * tf.cast(applied, tf.float32)
        write(self.pressure, tf.nn.relu(read(self.pressure) + change))
