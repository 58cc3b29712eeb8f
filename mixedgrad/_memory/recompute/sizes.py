"""The sizes of a graph's tensors, where only a run can tell some of their lengths."""

import math
from collections.abc import Iterable

import tensorflow as tf

from mixedgrad._rules.registry import Rerun, entry_for
from mixedgrad._tf import graphs
from mixedgrad._tf.runtime import key_of, static_dims

# Keras's default batch size, and a guess for any other unknown length.
_BATCH, _LENGTH = 32, 256


def guessed(dims: Iterable[int | None]) -> int:
    return math.prod(_LENGTH if dim is None else dim for dim in dims)


class Sizes:
    """Follows ops in order. What matters is how sizes compare, so one guess is carried onward."""

    def __init__(self) -> None:
        self._elements: dict[int, float] = {}

    def elements(self, tensor: tf.Tensor) -> float:
        if key_of(tensor) in self._elements:
            return self._elements[key_of(tensor)]
        dims = static_dims(tensor)
        return guessed([dims[0] or _BATCH, *dims[1:]] if dims else ())

    def bytes(self, tensor: tf.Tensor) -> float:
        if tensor.dtype == tf.variant:
            return _list_bytes(tensor)
        return 0 if tensor.dtype == tf.resource else self.elements(tensor) * tensor.dtype.size

    def follow(self, op: tf.Operation) -> None:
        for output in op.outputs:
            dims = static_dims(output)
            if op.inputs and (dims is None or None in dims):
                self._elements[key_of(output)] = self._inferred(op, output)

    def _inferred(self, op: tf.Operation, output: tf.Tensor) -> float:
        dims = static_dims(output)
        if entry_for(op.type).rerun is Rerun.VIEW:
            return self.elements(op.inputs[output.value_index])
        if dims is None:
            return max(map(self.elements, op.inputs))
        # The product of the unknown lengths, in each input that has as many.
        unknown = [
            self.elements(x) / math.prod(filter(None, own))
            for x in op.inputs
            if (own := static_dims(x)) and own.count(None) == dims.count(None)
        ]
        return max(unknown) * math.prod(filter(None, dims)) if unknown else self.elements(output)


def _list_bytes(variant: tf.Tensor) -> float:
    """Of what a loop saved, over all its turns."""
    op, dtype = variant.op, graphs.list_element_dtype(variant)
    if op.type not in graphs.LOOPS or dtype is None or dtype in (tf.variant, tf.resource):
        return 0
    turns, shape = tf.get_static_value(op.inputs[1]), graphs.list_element_shape(variant)
    dims = shape.as_list() if shape.rank else [1]
    turns = None if turns is None or turns < 0 else int(turns)
    return guessed([turns, dims[0] or _BATCH, *dims[1:]]) * dtype.size
