"""What one tape has seen."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._core import graph_nodes
from mixedgrad._core.numerics import Checker
from mixedgrad._dtypes import DIFFERENTIABLE
from mixedgrad._rules.node import Node
from mixedgrad._rules.walker import Walker
from mixedgrad._tf import graphs, runtime
from mixedgrad._tf.runtime import key_of


class Mark(NamedTuple):
    """What is left of an op, tracked or not, when its tensors are gone: enough for `explain`."""

    type: str
    input_keys: Sequence[int]
    output_keys: Sequence[int]
    dtype: tf.DType | None


@dataclasses.dataclass
class _Span:
    """The ops that `graph` gained while the tape was recording."""

    graph: tf.Graph
    start: int
    stop: int | None = None


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A record as it stands: its nodes in order, and the keys that depend on something watched."""

    nodes: list[Node]
    tracked: set[int]
    aliases: dict[int, int]
    marks: list[Mark]
    boundaries: list[int]  # The keys at which recording began and ended, alternating.

    def key(self, tensor: tf.Tensor) -> int:
        """A tensor's key, which is the same inside and outside a graph that captures it."""
        return self.aliases.get(key_of(tensor), key_of(tensor))


class Record:
    """Eager ops are added as they run; of a graph, only the positions are noted."""

    def __init__(
        self,
        walker: Walker,
        *,
        persistent: bool = True,
        watch_accessed: bool = False,
        checker: Checker | None = None,
    ) -> None:
        self.walker, self.checker = walker, checker
        self.persistent, self.watch_accessed = persistent, watch_accessed
        self.eager = True
        self.began_stopped = False
        self.nodes: list[Node] = []
        self.marks: list[Mark] = []
        self.tracked: set[int] = set()
        self.variables: dict[int, tf.Variable] = {}
        self.prepared_calls: dict[int, Node] = {}  # Graph calls, by their first output's key.
        self._boundaries: list[int] = []
        self._spans: list[_Span] = []
        self._watched_from: dict[int, tuple[tf.Graph, int]] = {}

    def begin(self) -> None:
        self.eager = tf.executing_eagerly()
        self._boundaries.append(runtime.next_key())
        # A tape that is opened where recording is stopped (in `recompute_grad`, say) still records.
        self.began_stopped = runtime.recording_is_stopped()
        if not self.eager:
            graph = graphs.current_graph()
            self._spans.append(_Span(graph, graph.num_operations()))

    def end(self) -> None:
        self._boundaries.append(runtime.next_key())
        if not self.eager:
            self._spans[-1].stop = self._spans[-1].graph.num_operations()

    def watch(self, tensor: tf.Tensor) -> None:
        key = key_of(tensor)
        if self._spans and key not in self.tracked:
            graph = self._spans[-1].graph
            self._watched_from[key] = graph, graph.num_operations()
        self.tracked.add(key)

    def watch_variable(self, variable: tf.Variable) -> None:
        for component in runtime.variable_components(variable):
            handle = component.handle
            self.variables.setdefault(key_of(handle), component)
            self.watch(handle)

    def snapshot(self) -> Snapshot:
        if not self._spans:
            return Snapshot(list(self.nodes), self.tracked, {}, self.marks, self._boundaries)
        spans = [*self._spans, *self._unfinished_bodies()]
        aliases = graph_nodes.capture_aliases({span.graph: None for span in spans})
        watched_from = {aliases.get(key, key): at for key, at in self._watched_from.items()}
        tracked = {aliases.get(key, key) for key in self.tracked}
        snapshot = Snapshot(list(self.nodes), tracked, aliases, list(self.marks), self._boundaries)

        def is_tracked(key: int, graph: tf.Graph, position: int) -> bool:
            watched_in, watched_at = watched_from.get(key, (graph, 0))
            return key in tracked and (watched_in is not graph or watched_at <= position)

        for span in spans:
            ops = span.graph.get_operations()[span.start : span.stop]
            for position, op in enumerate(ops, span.start):
                node = self._node(op, snapshot)
                snapshot.marks.append(mark_of(node))
                if node.type != "StopGradient" and any(
                    is_tracked(key, span.graph, position) for key in node.input_keys
                ):
                    snapshot.nodes.append(node)
                    tracked.update(differentiable_keys(node))
        return snapshot

    def _node(self, op: tf.Operation, snapshot: Snapshot) -> Node:
        node = graph_nodes.node_of(op, snapshot.key)
        prepared = self.prepared_calls.get(node.output_keys[0]) if node.output_keys else None
        if prepared is None:
            return node
        return dataclasses.replace(prepared, input_keys=list(map(snapshot.key, prepared.inputs)))

    def _unfinished_bodies(self) -> list[_Span]:
        """The loop bodies and branches, opened on this tape, that we are being called from."""
        last = self._spans[-1]
        chain = [] if tf.executing_eagerly() else graphs.enclosing_graphs(graphs.current_graph())
        if last.stop is not None or last.graph not in chain:
            return []
        return [_Span(graph, 0) for graph in reversed(chain[: chain.index(last.graph)])]

    def release(self, snapshot: Snapshot) -> None:
        """Lets go of every tensor, and keeps what `explain` needs."""
        self.nodes, self._spans, self.prepared_calls, self._watched_from = [], [], {}, {}
        self.marks, self.tracked = snapshot.marks, snapshot.tracked


def mark_of(node: Node) -> Mark:
    dtype = node.outputs[0].dtype if node.outputs else None
    return Mark(node.type, node.input_keys, node.output_keys, dtype)


def carries_adjoint(value: Any) -> bool:
    dtype = value.dtype
    if dtype in DIFFERENTIABLE or dtype == tf.resource:
        return True
    return dtype == tf.variant and (not isinstance(value, tf.Tensor) or runtime.is_trainable(value))


def differentiable_keys(node: Node) -> list[int]:
    """The keys of the outputs that can have an adjoint."""
    pairs = zip(node.output_keys, node.outputs, strict=True)
    return [key for key, output in pairs if carries_adjoint(output)]
