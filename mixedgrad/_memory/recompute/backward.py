"""A traced backward pass: what it reads of the forward pass.

The rules run first, as they always do. So what they read is known exactly, a custom gradient's
closure included, and no rule knows of recomputation.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import is_data
from mixedgrad._rules.registry import entry_for
from mixedgrad._rules.scaled import Scaled
from mixedgrad._rules.walker import Visit
from mixedgrad._tf import rewiring


@dataclasses.dataclass
class Stage:
    """The ops that one step's rule made, and that a result needs."""

    origin: tf.Operation | None  # The forward op, unless it is in another graph.
    cotangent: tf.Tensor | None
    ops: list[tf.Operation]

    def reads(self) -> Iterator[tuple[tf.Operation, int, tf.Tensor]]:
        for op in self.ops:
            if not entry_for(op.type).shape_only:
                yield from ((op, index, x) for index, x in enumerate(op.inputs))


def _tensors(adjoints: Iterable[Any]) -> list[tf.Tensor]:
    plain = [each.values if isinstance(each, Scaled) else each for each in adjoints]
    return list(filter(tf.is_symbolic_tensor, tf.nest.flatten(plain, expand_composites=True)))


def stages_of(graph: tf.Graph, visits: Sequence[Visit], results: Sequence[Any]) -> list[Stage]:
    made = graph.get_operations()
    needed = {tensor.op for tensor in _tensors(results)}
    for op in reversed(rewiring.operations(graph, visits[0].start)):
        if op in needed:
            needed.update(x.op for x in op.inputs)
    origins = [[y.op for y in _tensors(visit.node.outputs[:1])] for visit in visits]
    # Where replicas wait for each other, their rules' ops are interleaved.
    devices = {op.device for each in origins for op in each} | {tf.constant(0).device}
    stages, stops = [], [*(visit.start for visit in visits[1:]), len(made)]
    for visit, origin, stop in zip(visits, origins, stops, strict=True):
        ops = [op for op in made[visit.start : stop] if op in needed and op.device in devices]
        given = (x for x in _tensors(visit.cotangents) if x.graph is graph and is_data(x))
        here = origin[0] if origin and origin[0].graph is graph else None
        stages.append(Stage(here, next(given, None), ops))
    return stages


def is_given(tensor: tf.Tensor) -> bool:
    """Whether it is in memory whatever the backward pass reads: an argument, or a weight."""
    return tensor.op.type in ("Const", "Placeholder", "ReadVariableOp")
