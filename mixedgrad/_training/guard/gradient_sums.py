"""Finding the variables in which a step of the user's own keeps gradients, by following them."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from mixedgrad._tf import graphs, rewiring, runtime
from mixedgrad._tf.runtime import key_of
from mixedgrad._training.gradients import values_of
from mixedgrad._training.guard.journal import Journal


class GradientSums:
    """Of one step on one replica."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._is_hidden = journal, False
        self._derived: set[int] = set()  # The keys of the gradients, and of what is made of them.
        self._handles: set[int] = set()

    def add(self, gradients: Iterable[Any]) -> None:
        self._is_hidden |= not self._journal.is_on_top()
        self._derived |= {key_of(x) for x in map(values_of, gradients) if isinstance(x, tf.Tensor)}

    def _hear(self, inputs: Iterable[Any], outputs: Iterable[Any], *, may_hold_one: bool) -> None:
        tensors = [each for each in inputs if isinstance(each, tf.Tensor)]
        if may_hold_one or not self._derived.isdisjoint(map(key_of, tensors)):
            self._derived.update(map(key_of, outputs))
            self._handles.update(key_of(each) for each in tensors if each.dtype == tf.resource)

    def following(self) -> contextlib.AbstractContextManager[None]:
        """A graph can be read afterwards, but eager ops must be heard as they run."""
        if self._journal.graph is not None:
            return contextlib.nullcontext()
        return runtime.on_each_eager_op(functools.partial(self._hear, may_hold_one=False))

    def keys(self) -> set[int]:
        """A called function can't be seen into, so any variable that it writes may be one."""
        graph = self._journal.graph
        for op in () if graph is None else rewiring.operations(graph):
            is_hiding = self._is_hidden and op.type in graphs.CONTAINERS
            self._hear(op.inputs, op.outputs, may_hold_one=is_hiding)
        captured = () if graph is None else graphs.captures(graph)
        outside = {key_of(outer) for outer, inner in captured if key_of(inner) in self._handles}
        return self._handles | outside | self._journal.written_by_calls
