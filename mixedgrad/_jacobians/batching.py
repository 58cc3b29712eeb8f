"""Running a program on many rows at once, in the current graph.

The hot ops have rules here, and the rest use those of `tf.vectorized_map`. Ours can keep the row
axis second, after the examples. That is the layout of a `batch_jacobian`, which spares a transpose,
and it lets all examples share one copy of the basis until something tells them apart.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from mixedgrad._jacobians.elementwise import ACTIVATION_GRADIENTS, BROADCASTING
from mixedgrad._jacobians.program import NotVectorizableError, Program
from mixedgrad._shapes import as_vector, dims_of, join
from mixedgrad._tf import graphs
from mixedgrad._tf.runtime import key_of


class Rows(NamedTuple):
    """A value for each row, along `axis` 0 or 1.

    With `axis` 1, a set `examples` says that axis 0 has length 1 and stands for that many.
    """

    tensor: tf.Tensor
    axis: int = 0
    examples: Any = None

    def along(self, axis: int) -> tf.Tensor:
        """The full tensor, with the rows on `axis`."""
        tensor = self.tensor
        if self.examples is not None:
            tensor = tf.broadcast_to(tensor, as_vector([self.examples, *dims_of(tensor)[1:]]))
        if axis == self.axis:
            return tensor
        rank = tensor.shape.rank
        rest = tf.range(2, tf.rank(tensor)) if rank is None else range(2, rank)
        return tf.transpose(tensor, join([1, 0], rest))


Value: TypeAlias = Rows | tf.Tensor
_BatchingRule = Callable[[tf.Operation, Sequence[Value]], Rows | None]


def _aligned(op: tf.Operation, values: Sequence[Value]) -> tuple[list[tf.Tensor], int, Any] | None:
    """Operands that broadcast against each other, their row axis, and `Rows.examples`."""
    rank = op.outputs[0].shape.rank
    pairs = list(zip(op.inputs, values, strict=True))
    if rank is None or any(
        x.shape.rank is None or (isinstance(value, Rows) and x.shape.rank != rank)
        for x, value in pairs
    ):
        return None
    varying = [value for value in values if isinstance(value, Rows)]
    if not any(value.axis for value in varying):
        return [value.tensor if isinstance(value, Rows) else value for value in values], 0, None
    operands = [
        (value.tensor if value.axis else value.along(1))
        if isinstance(value, Rows)
        else (tf.expand_dims(value, 1) if x.shape.rank == rank else value)
        for x, value in pairs
    ]
    shared = next((value for value in varying if value.examples is not None), None)
    leads = {operand.shape[0] for operand in operands if operand.shape.rank == rank + 1}
    if shared is None or leads - {1, None}:
        return operands, 1, None
    if None in leads:  # It may turn out to be 1, and then it would not broadcast for us.
        operands[next(i for i, value in enumerate(values) if value is shared)] = shared.along(1)
        return operands, 1, None
    return operands, 1, shared.examples


def _elementwise(op: tf.Operation, values: Sequence[Value]) -> Rows | None:
    aligned = _aligned(op, values)
    return aligned and Rows(graphs.copy_op(op, aligned[0])[0], *aligned[1:])


def _activation_gradient(op: tf.Operation, values: Sequence[Value]) -> Rows | None:
    """Computes the slope once, where the fused kernel would need it tiled for every row."""
    position = ACTIVATION_GRADIENTS[op.type]
    point = values[1 - position]
    if isinstance(point, Rows):
        return None
    slope, ones = list(values), tf.ones_like(point)
    slope[position] = ones
    operands = list(values)
    operands[1 - position] = graphs.copy_op(op, slope)[0]
    aligned = _aligned(op, operands)
    return aligned and Rows(aligned[0][0] * aligned[0][1], *aligned[1:])


def _matrix_product(op: tf.Operation, values: Sequence[Value]) -> Rows | None:
    left, right = values
    flip_left, flip_right = op.get_attr("transpose_a"), op.get_attr("transpose_b")
    if not isinstance(left, Rows):
        return None
    if isinstance(right, Rows):
        if not flip_left or flip_right or op.inputs[0].shape[0] != 1:
            return None
        # An outer product for each row: a weight's gradient for one example.
        return Rows(left.along(0)[:, 0, :, None] * right.along(0))
    if flip_left:
        return None
    first, second, inner = dims_of(left.tensor)
    flat = tf.reshape(left.tensor, as_vector([first * second, inner]))
    product = tf.matmul(flat, right, transpose_b=flip_right)
    shape = as_vector([first, second, dims_of(product)[1]])
    return left._replace(tensor=tf.reshape(product, shape))


def _reshape(op: tf.Operation, values: Sequence[Value]) -> Rows | None:
    rows, before, after = values[0], op.inputs[0].shape, op.outputs[0].shape
    if not (isinstance(rows, Rows) and rows.axis and before.rank and after.rank):
        return None
    if not before[1:].num_elements() or before[1:].num_elements() != after[1:].num_elements():
        return None
    shape = as_vector([*dims_of(rows.tensor)[:2], *after[1:]])
    return rows._replace(tensor=tf.reshape(rows.tensor, shape))


_RULES: dict[str, _BatchingRule] = {
    **dict.fromkeys(BROADCASTING, _elementwise),
    **dict.fromkeys(ACTIVATION_GRADIENTS, _activation_gradient),
    "MatMul": _matrix_product,
    "Reshape": _reshape,
}


def _borrowed_rule(op: tf.Operation, values: Sequence[Value], count: Any) -> list[Value]:
    if not graphs.has_batching_rule(op.type):
        raise NotVectorizableError(f"TensorFlow has no batching rule for {op.type}")
    if op.type == "Conv2DBackpropFilter" and op.get_attr("padding") == b"EXPLICIT":
        raise NotVectorizableError(f"TensorFlow's batching rule for {op.type} drops its padding")
    inputs = [(v.along(0), True) if isinstance(v, Rows) else (v, False) for v in values]
    try:
        outputs = graphs.batch_op(op, inputs, count)
    except (graphs.ConversionNotImplementedError, ValueError, AssertionError, TypeError) as error:
        raise NotVectorizableError(
            f"TensorFlow's batching rule for {op.type} fails here"
        ) from error
    return [Rows(tensor) if stacked else tensor for tensor, stacked in outputs]


def _batched(op: tf.Operation, values: Sequence[Value], count: Any) -> Sequence[Value]:
    if not any(isinstance(value, Rows) for value in values):
        return graphs.copy_op(op, values)
    own = _RULES[op.type](op, values) if op.type in _RULES else None
    return _borrowed_rule(op, values, count) if own is None else [own]


def _restore_shape(value: Value, original: tf.Tensor, count: Any) -> None:
    if not isinstance(value, Rows):
        if tf.is_symbolic_tensor(value):
            value.set_shape(original.shape)
    elif original.shape.rank is not None:
        dims = original.shape.as_list()
        dims.insert(value.axis, None if tf.is_tensor(count) else count)
        value.tensor.set_shape(dims if value.examples is None else [1, *dims[1:]])


def run_batched(program: Program, inputs: Sequence[Rows], count: Any) -> list[Rows | None]:
    """The program's outputs for `count` rows of its inputs.

    The ops go straight into the current graph, not into a function, so that an outer tape
    differentiates them like any others.
    """
    program.require_vectorizable()
    values: dict[int, Value] = {
        key_of(inside): tf.convert_to_tensor(outside)
        for outside, inside in graphs.captures(program.graph)
    }
    for placeholder, rows in zip(program.inputs, inputs, strict=True):
        _restore_shape(rows, placeholder, count)
        values[key_of(placeholder)] = rows
    for op in program.ops:
        results = _batched(op, [values[key_of(tensor)] for tensor in op.inputs], count)
        for output, result in zip(op.outputs, results, strict=True):
            _restore_shape(result, output, count)
            values[key_of(output)] = result
    return [None if y is None else _as_rows(values[key_of(y)], count) for y in program.outputs]


def _as_rows(value: Value, count: Any) -> Rows:
    if isinstance(value, Rows):
        return value
    return Rows(tf.broadcast_to(value, tf.concat([[count], tf.shape(value)], 0)))
