"""The nodes that have been read from a record so far, and the steps among them."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._record.pruning import prune
from mixedgrad._rules import Node, Step, entry_for
from mixedgrad._tf import graphs
from mixedgrad._tf.runtime import key_of
from mixedgrad._upstream import upstream


class Mark(NamedTuple):
    """What is left of an op, tracked or not, when its tensors are gone: enough for `explain`.

    `layer` is the one that made an assignment, and `container` is a graph's loop, branch or call,
    or the graph of an eager call that may write a variable.
    """

    type: str
    input_keys: Sequence[int]
    output_keys: Sequence[int]
    dtype: tf.DType | None
    layer: Any = None
    container: tf.Operation | tf.Graph | None = None


def mark_of(node: Node) -> Mark:
    dtype = node.outputs[0].dtype if node.outputs else None
    layer = None
    if entry_for(node.type).assigns:  # In a graph, only an op with a result knows its layer.
        layer = node.layer if node.op is None else graphs.noted_layer(node.inputs[-1].op)
    container = node.op if node.type in graphs.CONTAINERS else None
    return Mark(node.type, node.input_keys, node.output_keys, dtype, layer, container)


@dataclasses.dataclass(eq=False)
class Snapshot:
    """The nodes that depend on something watched, in order, and the keys that do."""

    nodes: list[Node]
    tracked: set[int]
    marks: list[Mark]
    boundaries: list[int]  # The keys at which recording began and ended, alternating.
    aliases: dict[int, int] = dataclasses.field(default_factory=dict)
    # For each graph, the keys of recomputed tensors and of the ones that they stand for.
    originals: dict[Any, dict[int, int]] = dataclasses.field(default_factory=dict)
    _makers: dict[int, list[int]] | None = None  # For each key, the positions of its nodes.
    _indexed: int = 0

    def key(self, tensor: tf.Tensor) -> int:
        """A tensor's key, which is the same inside and outside a graph that captures it."""
        return self.aliases.get(key_of(tensor), key_of(tensor))

    def steps(self, targets: Collection[int | None], sources: Collection[int | None]) -> list[Step]:
        """From the second call on, this takes a time that grows with the path, not the record."""
        if any(
            not set(sources).isdisjoint(each.values()) for each in self.originals.values() if each
        ):
            return prune(self._as_if_nothing_was_recomputed(), targets, sources)
        if self._makers is None:
            self._makers = collections.defaultdict(list)
            return prune(self.nodes, targets, sources)
        for position in range(self._indexed, len(self.nodes)):
            self.index(position, self.nodes[position].output_keys)
        self._indexed = len(self.nodes)
        makers: dict = self._makers
        earliest = min((makers.get(key, [0])[0] for key in sources if key is not None), default=0)

        def positions(keys: Iterable[int | None]) -> Iterable[int]:
            return (each for key in keys for each in makers.get(key, ()) if each >= earliest)

        found = upstream(positions(targets), lambda each: positions(self.nodes[each].input_keys))
        return prune((self.nodes[position] for position in sorted(found)), targets, sources)

    def _as_if_nothing_was_recomputed(self) -> list[Node]:
        """For a source that was recomputed, and so is bypassed by the ops that read its copy."""
        original = {new: old for each in self.originals.values() for new, old in each.items()}
        return [
            dataclasses.replace(
                node, input_keys=[original.get(key, key) for key in node.input_keys]
            )
            for node in self.nodes
        ]

    def index(self, position: int, keys: Iterable[int]) -> None:
        if self._makers is not None:
            for key in keys:
                self._makers[key].append(position)

    def ends_in(self, op_type: str, tensors: Sequence[tf.Tensor]) -> bool:
        """Whether ops of this type made all the tensors, but for casts and reshaping."""
        makers = {key: mark for mark in self.marks for key in mark.output_keys}

        def made_by(key: int) -> str | None:
            while key in makers and makers[key].type in ("Cast", "Identity", "Reshape"):
                key = makers[key].input_keys[0]
            return makers[key].type if key in makers else None

        return all(made_by(self.key(tensor)) == op_type for tensor in tensors)
