"""A function of some variables, called at trial points so that they leave no trace."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._jacobians.by_example import flat
from mixedgrad._jacobians.linearization import Linearization
from mixedgrad._sources import Structure
from mixedgrad._tape.gradient_tape import GradientTape, record_of
from mixedgrad._tf import resources
from mixedgrad._training.guard import journal

Function = Callable[[], list[tf.Tensor]]


def split(vector: tf.Tensor, like: Sequence[Any]) -> list[tf.Tensor]:
    """Undoes `flat`."""
    parts = tf.split(vector, [math.prod(each.shape) for each in like])
    pairs = zip(parts, like, strict=True)
    return [tf.cast(tf.reshape(part, each.shape), each.dtype) for part, each in pairs]


def _require_repeatable(writes: journal.Journal, variables: Sequence[tf.Variable]) -> None:
    if own := writes.backups.keys() & journal.keys(variables):
        raise ValueError(
            "A step needs to be the only one that writes its variables. Received: a forward "
            f"pass that writes {resources.variable_name(writes.backups[min(own)].handle)}, as "
            "SpectralNormalization does. Use another optimizer, such as Adam."
        )
    if writes.draws:
        raise ValueError(
            "Each trial point of a step needs the same random numbers. Received: a "
            f"{min(writes.draws)} op, which draws new ones. Draw them beforehand, or with "
            "keras.random and a SeedGenerator."
        )


class Trials:
    """One step's calls of a function. Points are flat float64 vectors.

    The first call is the step's real one. What it writes, such as statistics and seeds, is held
    back until `finish`, so that every trial starts from the same state.

    Attributes:
        start: The point at which the step began.
        outputs, linear: The first call's, and their derivatives.
        first_values: Those outputs as one vector.
        epsilon: The rounding error of the narrowest of them.
    """

    def __init__(self, first: Function, again: Function, variables: Sequence[tf.Variable]) -> None:
        self.variables, self._again = variables, again
        self.start = flat(variables, variables)
        with journal.writing_to(writes := journal.Journal()):
            tape, self.outputs = self._recorded(first)
        self._held = [(backup, backup.now()) for backup in writes.backups.values()]
        for backup in writes.backups.values():
            backup.restore(None)
        _require_repeatable(writes, variables)
        self.linear = self._linearized(tape, self.outputs)
        if not self.linear.steps:
            raise ValueError(
                "A step needs a loss that depends on the variables. Received: one that depends on "
                "none of them. Compute it inside the function, with TensorFlow's or Keras's ops."
            )
        self.first_values = flat(self.outputs, self.outputs)
        is_single = any(each.dtype == tf.float32 for each in (*variables, *self.outputs))
        self.epsilon = 2.0 ** (-23 if is_single else -52)

    def _recorded(self, function: Function) -> tuple[GradientTape, list[tf.Tensor]]:
        with GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(self.variables)
            return tape, [tf.identity(each) for each in function()]

    def _linearized(self, tape: GradientTape, outputs: list[tf.Tensor]) -> Linearization:
        targets, sources = Structure(outputs, "target"), Structure(self.variables)
        return Linearization.of(record_of(tape), targets.leaves, sources.leaves)

    def _move_to(self, point: tf.Tensor) -> None:
        for variable, value in zip(self.variables, split(point, self.variables), strict=True):
            variable.assign(value)

    @contextlib.contextmanager
    def _at(self, point: tf.Tensor) -> Iterator[None]:
        writes = journal.Journal()
        try:
            with journal.writing_to(writes):
                self._move_to(point)
                yield
        finally:
            for backup in writes.backups.values():
                backup.restore(None)

    def rounded(self, point: tf.Tensor) -> tf.Tensor:
        """As the variables would hold it."""
        return flat(split(point, self.variables), self.variables)

    def values(self, point: tf.Tensor) -> tf.Tensor:
        with self._at(point):
            outputs = self._again()
            return tf.ensure_shape(flat(outputs, outputs), self.first_values.shape)

    def loss_and_gradient(self, point: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with self._at(point):
            tape, (loss,) = self._recorded(self._again)
            adjoints = self._linearized(tape, [loss]).pull_back_once([tf.ones_like(loss)])
            gradient = tf.ensure_shape(flat(adjoints, self.variables), point.shape)
            return tf.cast(loss, tf.float64), gradient

    def finish(self, point: tf.Tensor, counts: tf.Tensor) -> None:
        """If the step `counts`, moves to the point and makes the first call's writes."""
        self._move_to(tf.where(counts, point, self.start))
        for backup, written in self._held:
            backup._replace(before=written).restore(counts)
