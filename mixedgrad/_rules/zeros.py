"""Turning the symbolic zero into a tensor, for a rule that needs one."""

from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import DIFFERENTIABLE, wide_dtype
from mixedgrad._rules import lists
from mixedgrad._rules.walker import Adjoint, Options
from mixedgrad._shapes import as_vector, shape_of
from mixedgrad._tf import runtime


def value_dtype(value: Any) -> tf.DType:
    """A tensor's dtype, or that of the variable behind a handle."""
    return runtime.shape_and_dtype(value)[1] if value.dtype == tf.resource else value.dtype


def zero_adjoint(value: Any, options: Options) -> tf.Tensor | None:
    if value.dtype == tf.variant:
        return lists.zeros_for(value, options)
    dtype = value_dtype(value)
    if dtype not in DIFFERENTIABLE:
        return None
    return tf.zeros(as_vector(shape_of(value)), wide_dtype(dtype))


def dense_or_zeros(adjoint: Adjoint, value: Any, options: Options) -> tf.Tensor | None:
    if adjoint is None:
        return zero_adjoint(value, options)
    return tf.convert_to_tensor(adjoint) if isinstance(adjoint, tf.IndexedSlices) else adjoint
