"""Tensor lists on many rows at once: one list, whose elements have the rows on their first axis."""

from collections.abc import Sequence

import tensorflow as tf

from mixedgrad._rules import lists
from mixedgrad._tf import op_defs
from mixedgrad._vectorize.batching import Operand, RowBatch, Rows, on_axis

SIZES = ("TensorListElementShape", "TensorListLength")
WHOLE = ("AddN", "Identity", "ZerosLike")  # The ops on tensors that take lists too.


def with_rows(value: Operand, batch: RowBatch) -> tf.Tensor:
    if isinstance(value, Rows):
        return value.tensor
    if (blank := lists.blank_like(value, rows=batch.rows)) is not None:
        return blank
    return lists.listed(on_axis(lists.stacked(value), 1, batch))


def from_tensor(op: tf.Operation, values: Sequence[Operand], batch: RowBatch) -> Rows | None:
    if isinstance(values[1], Rows):
        return None
    return Rows(lists.listed(on_axis(values[0], 1, batch)))


def size(op: tf.Operation, values: Sequence[Operand], batch: RowBatch) -> list[Operand]:
    (found,) = op_defs.run(op.type, [with_rows(values[0], batch)], op.get_attr)
    is_shape = op.type == "TensorListElementShape" and found.shape.rank != 0
    return [found[1:] if is_shape else found]


def read(op: tf.Operation, values: Sequence[Operand], batch: RowBatch) -> list[Operand] | None:
    """For an op that takes the list first and its elements' shape last."""
    if any(isinstance(value, Rows) for value in values[1:]):
        return None
    inputs = [
        with_rows(values[0], batch),
        *values[1:-1],
        lists.led_by(batch.rows, values[-1]),
    ]
    axis = int(op.type == "TensorListStack")
    return [Rows(each, axis) for each in op_defs.run(op.type, inputs, op.get_attr)]


def write(op: tf.Operation, values: Sequence[Operand], batch: RowBatch) -> Rows | None:
    """For one that takes the list first and an element last."""
    if any(isinstance(value, Rows) for value in values[1:-1]) or op.inputs[-1].dtype == tf.variant:
        return None
    inputs = [with_rows(values[0], batch), *values[1:-1], on_axis(values[-1], 0, batch)]
    return Rows(op_defs.run(op.type, inputs, op.get_attr)[0])


def as_a_whole(op: tf.Operation, values: Sequence[Operand], batch: RowBatch) -> Rows | None:
    if lists.element_dtype(op.inputs[0]) is None:
        return None
    return Rows(op_defs.run(op.type, [with_rows(each, batch) for each in values], op.get_attr)[0])
