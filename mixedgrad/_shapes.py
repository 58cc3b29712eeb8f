"""Shapes that are Python numbers where they are known, and tensors only where they are not."""

import math
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from mixedgrad._tf import runtime


def shape_of(value: Any) -> Any:
    """A tuple if every dimension is known, else a tensor. A handle has its variable's shape."""
    if value.dtype == tf.resource:
        shape = runtime.shape_and_dtype(value)[0]
        return tuple(shape) if shape.is_fully_defined() else tf.raw_ops.VariableShape(input=value)
    dims = runtime.static_dims(value)
    return tf.shape(value) if dims is None or None in dims else dims


def as_vector(shape: Any) -> tf.Tensor:
    """A shape as an int32 tensor; an empty tuple would otherwise become float32."""
    return tf.convert_to_tensor(shape, tf.int32)


def dims_of(tensor: tf.Tensor) -> list[Any]:
    """Each dimension of a tensor of known rank, as a number or a scalar tensor."""
    dims = tensor.shape.as_list()
    if None not in dims:
        return dims
    dynamic = tf.shape(tensor)
    return [dynamic[axis] if dim is None else dim for axis, dim in enumerate(dims)]


def size_of(shape: Any) -> Any:
    return tf.reduce_prod(shape) if tf.is_tensor(shape) else math.prod(shape)


def estimated_size(dims: Iterable[int | None]) -> int:
    """For choosing between ways that are all right: an unknown length counts as a large batch."""
    return math.prod(256 if dim is None else dim for dim in dims)


def join(*shapes: Any) -> Any:
    """Concatenates shapes."""
    if any(tf.is_tensor(shape) for shape in shapes):
        return tf.concat([as_vector(shape) for shape in shapes], 0)
    return [dim for shape in shapes for dim in shape]
