"""Which of a graph's ops give the same result, and nothing else, if they run a second time."""

import tensorflow as tf

from mixedgrad._dtypes import is_data
from mixedgrad._record import recorder
from mixedgrad._record.graph_nodes import plain_node
from mixedgrad._record.pruning import carries_adjoint
from mixedgrad._record.record import Record
from mixedgrad._record.repeating import Purpose, obstacle
from mixedgrad._rules.registry import entry_for
from mixedgrad._tf import graphs
from mixedgrad._tf.runtime import key_of


class Eligible:
    """Judges ops for one backward pass of `record`."""

    def __init__(self, record: Record) -> None:
        self._watched = record.watched_in_graphs()
        outer = [each for each in recorder.thread.records if not each.eager]
        self._snapshots = [each.snapshot() for each in outer]
        self._watched.update(*(each.watched_in_graphs() for each in outer))
        self._is_recorded = recorder.anyone_is_recording()

    def __contains__(self, op: tf.Operation) -> bool:
        if not any(map(is_data, op.inputs)):  # Nothing could hold a copy back.
            return False
        if op.type in graphs.CONTAINERS:
            # A copy can't be differentiated: the custom gradients in it know only the original.
            return not (self._is_recorded or obstacle([plain_node(op)], Purpose.RECOMPUTE))
        if obstacle([plain_node(op)], Purpose.RECOMPUTE):
            return False
        return self._watched.isdisjoint(map(key_of, op.outputs)) and not self._was_hidden(op)

    def _was_hidden(self, op: tf.Operation) -> bool:
        """Whether an open tape takes its result for a constant, as it wouldn't take a copy's."""
        return not entry_for(op.type).cut and any(
            any(each.key(x) in each.tracked for x in op.inputs)
            and any(carries_adjoint(y) and key_of(y) not in each.tracked for y in op.outputs)
            for each in self._snapshots
        )
