"""Taking back what a training step wrote, if the step turns out to be bad.

The optimizer protects weights and its own slots by not running. By then the forward pass has
already moved batch-norm statistics, random seeds and metrics, so a journal notes each Keras
variable's value before the step first writes it. Only what is written gets copied, and variables
that are created during the step are covered too.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._tf import distribution, graphs, keras_internals, runtime


class Journal:
    """The writes of one step on one replica.

    If `covers_updates`, the optimizers' writes are noted too. A step with several optimizers needs
    that, because one may have run by the time another finds the batch bad.
    """

    def __init__(self, covers_updates: bool) -> None:
        self.covers_updates = covers_updates
        self._graph = None if tf.executing_eagerly() else graphs.current_graph()
        self._before: dict[int, tuple[tf.Variable, tf.Tensor]] = {}
        self._forward_state: dict[int, tf.Variable] = {}
        self._verdicts: list[tf.Tensor] = []

    def note(self, variables: Iterable[Any]) -> list[tf.Variable]:
        """Keeps the present values of those `variables` that aren't noted yet."""
        stored = (
            keras_internals.stored_value(v) if isinstance(v, keras.Variable) else v
            for v in variables
        )
        local = list(map(distribution.local_component, stored))
        # A write in a loop or a branch is noted outside it, where the restoring happens.
        with contextlib.nullcontext() if self._graph is None else self._graph.as_default():
            for variable in local:
                if id(variable) not in self._before:
                    self._before[id(variable)] = variable, runtime.read_unwatched(variable)
        return local

    def note_forward_write(self, variable: keras.Variable) -> None:
        if tf.executing_eagerly() == (self._graph is None):  # Not initialization in `init_scope`.
            (local,) = self.note([variable])
            self._forward_state[id(local)] = local

    def state_is_finite(self) -> tf.Tensor:
        """Whether all that was finite before the step, and has been written since, still is."""
        checks = [
            tf.reduce_all(tf.math.is_finite(v) | ~tf.math.is_finite(self._before[key][1]))
            for key, v in self._forward_state.items()
            if v.dtype.is_floating
        ]
        return tf.reduce_all([True, *checks])

    def add_verdict(self, applied: tf.Tensor) -> None:
        if self._graph is None or applied.graph is self._graph:
            self._verdicts.append(applied)

    def undo_if_skipped(self, metrics: Iterable[keras.Variable]) -> None:
        """Restores everything after a skip, and else any metric that the batch made non-finite."""
        # An optimizer that ran inside a branch or a loop can't tell us what it decided.
        applied = tf.reduce_all(self._verdicts) if self._verdicts else self.state_is_finite()
        measures = {
            id(distribution.local_component(keras_internals.stored_value(v))) for v in metrics
        }
        finite = [
            tf.reduce_all(tf.math.is_finite(v) | ~tf.math.is_finite(before))
            for key, (v, before) in self._before.items()
            if key in measures and v.dtype.is_floating
        ]
        measured = tf.reduce_all([applied, *finite])
        for key, (variable, before) in self._before.items():
            kept = tf.where(measured if key in measures else applied, variable, before)
            distribution.assign_locally(variable, kept)


class _Thread(threading.local):
    journal: Journal | None = None


_thread = _Thread()


def _wrap_assignment(original: Callable[..., None]) -> Callable[..., None]:
    def direct_assign(variable: keras.Variable, value: Any) -> None:
        if _thread.journal is not None:
            _thread.journal.note_forward_write(variable)
        original(variable, value)

    return direct_assign


_patch = keras_internals.patch_assignment(_wrap_assignment)


def current() -> Journal | None:
    return _thread.journal


@contextlib.contextmanager
def writing_to(journal: Journal | None) -> Iterator[None]:
    """Makes `journal` this thread's; `None` pauses the noting."""
    previous, _thread.journal = _thread.journal, journal
    try:
        with _patch:
            yield
    finally:
        _thread.journal = previous
