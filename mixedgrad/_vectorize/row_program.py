"""One row's computation, traced into a graph of its own so that it can be measured and batched."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._rules.registry import entry_for, has_effects
from mixedgrad._tf import graphs, rewiring
from mixedgrad._tf.runtime import key_of

# What a dimension is taken to be, for sizing chunks, when only a run can tell.
ASSUMED_DIMENSION = 256
# Batching rules tile and transpose their operands, and kernels have scratch space.
_OVERHEAD = 4


class NotVectorizableError(Exception):
    """Says which op stands in the way."""


@dataclasses.dataclass(frozen=True)
class RowProgram:
    graph: Any
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor | None]
    ops: list[tf.Operation]  # Those that the outputs need, in order.
    summed: frozenset[int] = frozenset()  # The keys of tensors that stand for their sum over rows.

    @classmethod
    def trace(
        cls, function: Callable[..., Sequence[Any]], specs: Sequence[tf.TensorSpec]
    ) -> "RowProgram":
        graph = graphs.RowGraph()
        with graph.as_default():
            inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
            outputs = [
                None if y is None else tf.identity(tf.convert_to_tensor(y))
                for y in function(*inputs)
            ]
        wanted = {key_of(output) for output in outputs if output is not None}
        given = {key_of(inside) for _, inside in graphs.captures(graph)} | set(map(key_of, inputs))
        ops = []
        for op in reversed(rewiring.operations(graph)):
            keys = set(map(key_of, op.outputs))
            effect = op.type == "Assert" or has_effects(op.type)
            if given.isdisjoint(keys) and (effect or not wanted.isdisjoint(keys)):
                ops.append(op)
                wanted.update(map(key_of, op.inputs))
        return cls(graph, inputs, outputs, ops[::-1])

    def require_vectorizable(self) -> None:
        """Refuses what would convert without complaint, and then fail or mislead when it runs."""
        for op in self.ops:
            nested = graphs.nodes_within(op) if op.type in graphs.CONTAINERS else ()
            for op_type in (op.type, *(node.op for node in nested)):
                if has_effects(op_type):
                    raise NotVectorizableError(f"{op_type} has side effects")

    def _varying(self) -> set[int]:
        varying = set(map(key_of, self.inputs))
        for op in self.ops:
            if not entry_for(op.type).shape_only and not varying.isdisjoint(map(key_of, op.inputs)):
                varying.update(set(map(key_of, op.outputs)) - self.summed)
        return varying

    def kept_per_row(self) -> int:
        """The bytes of all that a row makes, which a tape around it may keep."""
        varying = self._varying()
        return sum(_bytes(y) for op in self.ops for y in op.outputs if key_of(y) in varying)

    def bytes_per_row(self) -> int:
        """An estimate, from the most that is alive at once, of what each row adds to memory."""
        varying = self._varying()
        alive = {key_of(y): _bytes(y) for y in self.outputs if y is not None}
        total = peak = sum(alive.values())
        for op in reversed(self.ops):
            for tensor in op.inputs:
                if key_of(tensor) in varying and key_of(tensor) not in alive:
                    alive[key_of(tensor)] = _bytes(tensor)
                    total += _bytes(tensor)
            peak = max(peak, total)
            total -= sum(alive.pop(key_of(output), 0) for output in op.outputs)
        return max(_OVERHEAD * peak, 1)


def _bytes(tensor: tf.Tensor) -> int:
    dims = [None] if tensor.shape.rank is None else tensor.shape.as_list()
    return tensor.dtype.size * math.prod(ASSUMED_DIMENSION if dim is None else dim for dim in dims)
