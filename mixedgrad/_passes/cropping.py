"""Running part of a loop's turn on some columns alone, as a `Crop` describes it."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import HALF
from mixedgrad._passes.form import Crop, Span, Tile
from mixedgrad._record.evaluator import Run
from mixedgrad._rules import Node
from mixedgrad._rules.example_axis import Place
from mixedgrad._tf import graphs


def _softmax(scores: tf.Tensor) -> tf.Tensor:
    """With a division for each element, XLA splits its GPU kernel in two at some widths."""
    powers = tf.exp(scores - tf.reduce_max(scores, -1, keepdims=True))
    return powers * tf.math.reciprocal(tf.reduce_sum(powers, -1, keepdims=True))


class Cropping:
    """For one turn. No cut is made before `zero` is known, so that XLA doesn't hold them all."""

    def __init__(self, crop: Crop | None, span: Span, zero: Any) -> None:
        self._tiles, self._length = (crop.tiles, crop.length) if crop else ({}, 0)
        self._columns, self._zero = span.columns, zero
        self._made = {(t.op.outputs[0], t.place or t): own.place for t, own in self._tiles.items()}

    def dims(self, tile: Tile, dims: list[int]) -> list[int]:
        place = self._made.get((tile.op.outputs[0], tile.place or tile))
        return dims if place is None else self._narrowed(dims, place)

    def _narrowed(self, dims: Sequence[int], place: Place) -> list[int]:
        return [*dims[: place.axis], len(self._columns), *dims[place.axis + 1 :]]

    def fitted(self, tensor: tf.Tensor, key: Any, wanted: Place | None = None) -> tf.Tensor:
        """Cut at the `wanted` place, or else with all its columns."""
        had, start, stop = self._made.get(key), self._columns.start, self._columns.stop
        axes = range(tensor.shape.rank or 0)
        if had is not None and had != wanted:
            margins = [[start, self._length - stop] if a == had.axis else [0, 0] for a in axes]
            tensor = tf.pad(tensor, margins)
        if wanted is not None and wanted != had:
            begin = [start + self._zero if axis == wanted.axis else 0 for axis in axes]
            tensor = tf.slice(tensor, begin, self._narrowed(tensor.shape, wanted))
        return tensor

    def run(self, run: Run, node: Node, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        own = self._tiles.get(node.attrs[0])
        wanted = own.inputs if own else [None] * len(inputs)
        inputs = list(map(self.fitted, inputs, node.input_keys, wanted))
        if own and node.type == "Softmax" and graphs.under_xla() and inputs[0].dtype not in HALF:
            return [_softmax(*inputs)]
        return run(node, inputs)
