"""What an optimizer counts about its steps: the skips, the loss scale and the recent norms."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._tf import distribution
from mixedgrad._training.guard import journal
from mixedgrad._training.guard.spikes import Spikes

COUNTERS = ("step_counter", "skipped_steps", "consecutive_skips", "overflows")
Backups = Mapping[int, journal.Backup]


def _change(variable: keras.Variable, backups: Backups) -> tf.Tensor:
    backup = backups.get(journal.key(variable))
    return tf.zeros((), variable.dtype) if backup is None else backup.now() - backup.before


@dataclasses.dataclass(frozen=True)
class Tally:
    """The counts of one of our optimizers. `scales` is false if its step never uses the scale."""

    optimizer: Any
    spikes: Spikes | None
    scales: bool

    @property
    def variables(self) -> list[keras.Variable]:
        own = [getattr(self.optimizer, name) for name in ("dynamic_scale", *COUNTERS)]
        return own if self.spikes is None else [*own, *self.spikes.state.values()]

    def scale(self) -> tf.Tensor:
        return distribution.read(self.optimizer.dynamic_scale) if self.scales else tf.ones(())

    def can_fall(self) -> tf.Tensor:
        floor = min(self.optimizer.min_scale, self.optimizer.initial_scale)
        return (self.scale() > floor) & (self.optimizer.dynamic and self.scales)

    def skipped(self, backups: Backups) -> tuple[tf.Tensor, tf.Tensor]:
        """Whether it has skipped since the journal began, and whether that was for a spike."""
        spiked = self.spikes is not None and _change(self.spikes.pressure, backups) > 0
        return _change(self.optimizer.skipped_steps, backups) > 0, tf.convert_to_tensor(spiked)

    def count(
        self, *, applied: tf.Tensor, skipped: tf.Tensor, overflowed: tf.Tensor, spiked: tf.Tensor
    ) -> None:
        """Counts a step. If none of the four holds, nothing changes."""
        optimizer, read, write = self.optimizer, distribution.read, distribution.write
        one = tf.cast(skipped, optimizer.skipped_steps.dtype)
        write(optimizer.skipped_steps, read(optimizer.skipped_steps) + one)
        in_a_row = read(optimizer.consecutive_skips) + one
        write(optimizer.consecutive_skips, in_a_row * tf.cast(~applied, one.dtype))
        if self.spikes is not None:
            self.spikes.count(applied=applied, spiked=spiked)
        if optimizer.dynamic and self.scales:
            self._adapt_scale(applied, overflowed)

    def _adapt_scale(self, applied: tf.Tensor, overflowed: tf.Tensor) -> None:
        optimizer, read, write = self.optimizer, distribution.read, distribution.write
        good, bad = (tf.cast(each, optimizer.overflows.dtype) for each in (applied, overflowed))
        streak = (read(optimizer.step_counter) + good) * (1 - bad)
        overflows = tf.minimum(read(optimizer.overflows) + bad, optimizer.hysteresis)
        grow = applied & (streak >= optimizer.dynamic_growth_steps)
        fall = overflowed & (overflows >= optimizer.hysteresis)
        floor = min(optimizer.min_scale, optimizer.initial_scale)
        ceiling = max(optimizer.max_scale, optimizer.initial_scale)
        scale = self.scale() * tf.where(grow, 2.0, tf.where(fall, 0.5, 1.0))
        write(optimizer.dynamic_scale, tf.clip_by_value(scale, floor, ceiling))
        kept = tf.cast(~grow, streak.dtype)
        write(optimizer.step_counter, streak * kept)
        write(optimizer.overflows, overflows * kept)


@dataclasses.dataclass(frozen=True)
class KerasTally:
    """The same for Keras's own `LossScaleOptimizer`, whose only sign of a skip is its scale."""

    optimizer: keras.optimizers.LossScaleOptimizer

    @property
    def variables(self) -> list[keras.Variable]:
        inner = set(map(id, self.optimizer.inner_optimizer.variables))
        return [each for each in self.optimizer.variables if id(each) not in inner]

    def scale(self) -> tf.Tensor:
        return distribution.read(self.optimizer.dynamic_scale)

    def can_fall(self) -> tf.Tensor:
        return tf.constant(True)

    def skipped(self, backups: Backups) -> tuple[tf.Tensor, tf.Tensor]:
        return _change(self.optimizer.dynamic_scale, backups) < 0, tf.constant(False)

    def halve(self, when: tf.Tensor) -> None:
        distribution.write(self.optimizer.dynamic_scale, self.scale() * tf.where(when, 0.5, 1.0))


AnyTally = Tally | KerasTally
