"""The value that each variable had before a training step first wrote it.

It listens to TensorFlow's ops, so it doesn't matter who writes: a layer, a metric, any optimizer, a
random generator, or a function that was traced long before. In a graph, a value that nothing goes
on to use is pruned, so only what may have to be restored is ever copied.
"""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._pieces import marking, permission
from mixedgrad._scoped import Scoped
from mixedgrad._tf import distribution, graphs, resources
from mixedgrad._tf.runtime import key_of


class Backup(NamedTuple):
    """A variable, with the value that it had before the step."""

    handle: tf.Tensor
    before: tf.Tensor

    def now(self) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.before.dtype)

    def restore(self, when: tf.Tensor | None) -> None:
        """Where `when` holds, or for certain if it is `None`."""
        value = self.before if when is None else tf.where(when, self.before, self.now())
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


def _spoiled(backup: Backup) -> tf.Tensor:
    """Where a value that was finite before the step no longer is."""
    is_finite, was_finite = tf.math.is_finite(backup.now()), tf.math.is_finite(backup.before)
    if is_finite.shape.is_fully_defined() and is_finite.shape == was_finite.shape:
        return was_finite & ~is_finite
    return tf.reduce_all(was_finite) & ~tf.reduce_all(is_finite)  # It may have changed its shape.


def first_spoiled(backups: Sequence[Backup]) -> tf.Tensor:
    """The position of the first one that has gained an inf or NaN, or else their number."""
    # XLA gives each reduction a kernel, so a weight and its slots share one.
    by_shape, none = collections.defaultdict(list), float(len(backups))
    is_compiled = graphs.under_xla() or permission.is_given()
    with marking.fused():
        for position, spoiled in enumerate(map(_spoiled, backups)):
            where = spoiled if is_compiled else tf.reduce_any(spoiled)
            by_shape[tuple(where.shape)].append(tf.where(where, float(position), none))
        # In floats, since TensorFlow finds the least of some integers on the host.
        firsts = [tf.reduce_min(functools.reduce(tf.minimum, each)) for each in by_shape.values()]
        return tf.cast(tf.reduce_min([*firsts, none]), tf.int64)


def key(variable: Any) -> int:
    """What a journal knows this replica's copy of a variable by."""
    return key_of(distribution.local_component(variable).handle)


def keys(variables: Iterable[Any]) -> set[int]:
    return set(map(key, variables))


class Journal:
    """The writes of one step on one replica.

    Attributes:
        backups: By key, in the order of their first writes.
        used: The keys of all the variables that were read or written.
        written_by_calls: The keys of those that a called function wrote.
        effects: In words, what else the step changes, which can't be restored.
        draws: The types of its random ops whose state is in no variable.
    """

    def __init__(self) -> None:
        self.graph = None if tf.executing_eagerly() else graphs.current_graph()
        self.strategy, self.replica = tf.distribute.get_strategy(), distribution.replica_index()
        self.backups: dict[int, Backup] = {}
        self.used: set[int] = set()
        self.written_by_calls: set[int] = set()
        self.effects: set[str] = set()
        self.draws: set[str] = set()
        self._recent: dict[int, Backup] = {}
        self.is_listening = True

    def is_on_top(self) -> bool:
        """Whether an op made now runs exactly once in each step."""
        return (None if tf.executing_eagerly() else graphs.current_graph()) is self.graph

    def is_within_reach(self) -> bool:
        """True in the step's branches and loops too, but not in a function, whose trace is kept."""
        if tf.executing_eagerly() or self.graph is None:
            return self.is_on_top()
        chain = graphs.enclosing_graphs(graphs.current_graph())
        return self.graph in chain[: chain.index(graphs.outside_control_flow(chain[0])) + 1]

    def take_recent(self) -> dict[int, Backup]:
        """The backups of the variables that were written since the last call."""
        recent, self._recent = self._recent, {}
        return recent

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        previous, self.is_listening = self.is_listening, False
        try:
            yield
        finally:
            self.is_listening = previous

    def hear(self, access: resources.Access) -> None:
        if not self.is_listening:
            return
        self.used.update(map(key_of, access.used))
        if self.is_within_reach():  # A function's writes are heard of when it is called.
            self.effects |= access.effects
            self.draws |= access.draws
            self.written_by_calls.update(map(key_of, access.written if access.is_call else ()))
            with self.paused():
                self._note(access.written)

    def _note(self, handles: Iterable[tf.Tensor]) -> None:
        for handle in handles:
            backup = self.backups.get(key_of(handle)) or self._first_backup(handle)
            if backup is not None:
                self.backups[key_of(handle)] = self._recent[key_of(handle)] = backup

    def _first_backup(self, handle: tf.Tensor) -> Backup | None:
        dtype = resources.variable_dtype(handle)
        if dtype is None or any(key_of(handle) in other.backups for other in self._peers()):
            return None
        if self.graph is None:
            exists = tf.raw_ops.VarIsInitializedOp(resource=handle)
        else:
            exists = not tf.is_symbolic_tensor(handle) or handle.graph is self.graph
        if not exists:
            return None
        # A write in a loop or a branch is noted outside it, where the restoring happens.
        outside = self.graph is not None and not self.is_on_top()
        with self.graph.as_default() if self.graph and outside else contextlib.nullcontext():
            return Backup(handle, tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))

    def _peers(self) -> list["Journal"]:
        """The other replicas'. A variable that they share belongs to the first that writes it."""
        return [
            other
            for other in list(_open)
            if other.strategy is self.strategy and other.replica != self.replica
        ]


_journals = Scoped[tuple[Journal, ...]](())
_open: list[Journal] = []


def _tell(access: resources.Access) -> None:
    journals = _journals.value
    if not journals and tf.distribute.has_strategy():
        # The replicas' threads wait while this one writes on their behalf.
        place = tf.distribute.get_strategy(), distribution.replica_index()
        journals = tuple(each for each in list(_open) if (each.strategy, each.replica) == place)
    for journal in journals:
        journal.hear(access)


@contextlib.contextmanager
def writing_to(journal: Journal) -> Iterator[None]:
    """Notes this thread's writes in `journal`."""
    _open.append(journal)
    try:
        with _journals.set((*_journals.value, journal)), resources.listening(_tell):
            yield
    finally:
        _open.remove(journal)
