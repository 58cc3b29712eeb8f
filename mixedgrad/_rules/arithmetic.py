"""Broadcasting arithmetic and reductions.

TensorFlow's rules would be right in float32 too. These use static shapes where they can, skip
unwanted adjoints, and let the tape drop tensors whose values they don't read.
"""

import math
from typing import Any

import tensorflow as tf

from mixedgrad._rules.op import Op
from mixedgrad._rules.table import rule, stock_in_float32
from mixedgrad._rules.walker import Adjoint
from mixedgrad._shapes import as_vector, shape_of
from mixedgrad._tf.runtime import static_dims


def broadcast_axes(dims: Any, others: Any) -> list[int] | None:
    """The axes along which `dims` was stretched to meet `others`; `None` if only a run can tell."""
    if dims is None or others is None:
        return None
    added = max(len(others) - len(dims), 0)
    axes = list(range(added))
    aligned = ((1,) * len(dims) + others)[len(others) :]
    for axis, (dim, other) in enumerate(zip(dims, aligned, strict=True), added):
        if other != 1 and dim is None:
            return None
        if other != 1 and dim == 1:
            axes.append(axis)
    return axes


def unbroadcast(adjoint: tf.Tensor, operand: Any, other: Any) -> tf.Tensor:
    """Sums `adjoint` over the axes along which `operand` was broadcast to meet `other`."""
    dims = static_dims(operand)
    axes = broadcast_axes(dims, static_dims(other))
    if axes is None:
        shape = as_vector(shape_of(operand))
        dynamic_axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=tf.shape(adjoint))
        return tf.reshape(tf.reduce_sum(adjoint, dynamic_axes), shape)
    if not axes:
        return adjoint
    summed = tf.raw_ops.Sum(input=adjoint, axis=axes)
    if len(axes) == len(static_dims(other) or ()) - len(dims or ()) and 1 not in (dims or ()):
        return summed
    return tf.reshape(summed, as_vector(shape_of(operand)))


def _conjugate(tensor: tf.Tensor) -> tf.Tensor:
    return tf.math.conj(tensor) if tensor.dtype.is_complex else tensor


@rule("Add", "AddV2", "Sub", inputs=())
def _add(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    x, y = op.inputs
    by_x = unbroadcast(cotangent, x, y) if op.needs[0] else None
    by_y = unbroadcast(cotangent, y, x) if op.needs[1] else None
    return [by_x, tf.raw_ops.Neg(x=by_y) if op.needs[1] and op.type == "Sub" else by_y]


@rule("Mul")
def _multiply(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    wide = op.widened([cotangent]).inputs
    return [
        unbroadcast(
            tf.raw_ops.Mul(x=cotangent, y=_conjugate(wide[other])), op.inputs[own], op.inputs[other]
        )
        if op.needs[own]
        else None
        for own, other in ((0, 1), (1, 0))
    ]


@rule("RealDiv")
def _divide(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    wide = op.widened([cotangent]).inputs
    x, y = op.inputs
    divisor = _conjugate(wide[1])
    by_x = unbroadcast(cotangent / divisor, x, y) if op.needs[0] else None
    if not op.needs[1]:
        return [by_x, None]
    return [by_x, unbroadcast(cotangent * (-_conjugate(wide[0]) / divisor / divisor), y, x)]


@rule("AddN", inputs=(), raw=True)
def _add_many(op: Op, cotangent: Adjoint) -> list[Adjoint]:
    return [cotangent] * len(op.inputs)


@rule("BiasAdd", inputs=())
def _bias_add(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    if not op.needs[1]:
        return [cotangent, None]
    layout = op.get_attr("data_format") or "NHWC"
    return [cotangent, tf.raw_ops.BiasAddGrad(out_backprop=cotangent, data_format=layout)]


@rule("Sum", "Mean", inputs=(1,))
def _reduce(op: Op, cotangent: tf.Tensor) -> Any:
    operand = op.inputs[0]
    dims, axes = static_dims(operand), tf.get_static_value(op.inputs[1])
    if dims is None or axes is None:
        return stock_in_float32(op, cotangent)
    reduced = {int(axis) % max(len(dims), 1) for axis in axes.flat}
    shape = shape_of(operand)
    sizes = [shape[axis] if dim is None else dim for axis, dim in enumerate(dims)]
    if op.type == "Mean":
        count = math.prod(size for axis, size in enumerate(sizes) if axis in reduced)
        cotangent /= tf.cast(count, cotangent.dtype)
    kept = [1 if axis in reduced else size for axis, size in enumerate(sizes)]
    return [tf.broadcast_to(tf.reshape(cotangent, as_vector(kept)), as_vector(shape)), None]


@rule("BroadcastTo", inputs=())
def _broadcast_to(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    return [unbroadcast(cotangent, op.inputs[0], op.outputs[0]), None]


@rule("Fill", inputs=())
def _fill(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    return [None, tf.reduce_sum(cotangent)]
