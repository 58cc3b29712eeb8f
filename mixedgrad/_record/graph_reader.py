"""Reading into a snapshot the ops that graphs gained while a tape was recording."""

import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

from mixedgrad._record import graph_nodes
from mixedgrad._record.pruning import differentiable_keys
from mixedgrad._record.snapshot import Snapshot, mark_of
from mixedgrad._rules import Node
from mixedgrad._tf import graphs, rewiring

Watch = tuple[int, tf.Graph | None, int]  # A key, and the graph and position at which it began.


@dataclasses.dataclass
class OpRange:
    """The ops that `graph` gained while the tape was recording."""

    graph: tf.Graph
    start: int
    stop: int | None = None


class GraphReader:
    """Each `read` goes on from where the last one stopped."""

    def __init__(self, snapshot: Snapshot, prepared_calls: Mapping[int, Node]) -> None:
        self.snapshot, self._prepared_calls = snapshot, prepared_calls
        self._watched_from: dict[int, tuple[tf.Graph | None, int]] = {}
        self._containers: list[int] = []  # Positions of the loops, branches and calls.
        self._watches = self._spans = self._position = 0

    def read(self, spans: Sequence[OpRange], watches: Sequence[Watch]) -> Snapshot:
        snapshot, last = self.snapshot, spans[-1]
        unread = self._spans < len(spans) - 1 or self._position != last.stop
        if unread or self._watches < len(watches):
            snapshot.aliases = graph_nodes.capture_aliases({span.graph: None for span in spans})
        for watched, graph, position in watches[self._watches :]:
            key = snapshot.aliases.get(watched, watched)
            if key not in snapshot.tracked:
                snapshot.tracked.add(key)
                self._watched_from[key] = graph, position
        self._watches = len(watches)
        self._read_containers_again()
        for number in range(self._spans, len(spans)):
            span = spans[number]
            start = max(span.start, self._position if number == self._spans else 0)
            ops = rewiring.operations(span.graph, start, span.stop)
            snapshot.originals[span.graph] = graphs.notes(span.graph).originals
            for position, op in enumerate(ops, start):
                self._add(op, position)
        self._spans, self._position = len(spans) - 1, start + len(ops)
        return snapshot

    def _read_containers_again(self) -> None:
        """Differentiating one gives it more outputs, which a second derivative has to follow."""
        for position in self._containers:
            old = self.snapshot.nodes[position]
            if old.op is not None and len(old.op.outputs) != len(old.outputs):
                new = self.snapshot.nodes[position] = self._node(old.op)
                self.snapshot.index(position, new.output_keys[len(old.outputs) :])
                self.snapshot.tracked.update(differentiable_keys(new))

    def _is_tracked(self, key: int, graph: tf.Graph, position: int) -> bool:
        watched_in, watched_at = self._watched_from.get(key, (graph, 0))
        return key in self.snapshot.tracked and (watched_in is not graph or watched_at <= position)

    def _add(self, op: tf.Operation, position: int) -> None:
        snapshot, node = self.snapshot, self._node(op)
        snapshot.marks.append(mark_of(node))
        if node.type != "StopGradient" and any(
            self._is_tracked(key, op.graph, position) for key in node.input_keys
        ):
            if node.type in graphs.CONTAINERS:
                self._containers.append(len(snapshot.nodes))
            snapshot.nodes.append(node)
            for key in differentiable_keys(node):
                snapshot.tracked.add(key)
                self._watched_from.pop(key, None)  # Watching it later takes nothing away.

    def _node(self, op: tf.Operation) -> Node:
        key = self.snapshot.key
        node = graph_nodes.node_of(op, key)
        prepared = self._prepared_calls.get(node.output_keys[0]) if node.output_keys else None
        if prepared is None:
            return node
        return dataclasses.replace(prepared, input_keys=list(map(key, prepared.inputs)))
