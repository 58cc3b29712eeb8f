"""The dtypes and the zeros of tensor lists."""

from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import HALF
from mixedgrad._rules.walker import Options
from mixedgrad._tf import graphs


def element_dtype(tensor: tf.Tensor) -> tf.DType | None:
    """The dtype of a list's elements, or `None` for any other tensor."""
    return graphs.list_element_dtype(tensor) if tensor.dtype == tf.variant else None


def is_half_list(tensor: Any) -> bool:
    return element_dtype(tensor) in HALF


def zeros_for(tensor: tf.Tensor, options: Options, capacity: Any = None) -> tf.Tensor:
    """The zero adjoint of a variant. `capacity` marks an empty list that will be pushed to."""
    if not (options.wide_lists and is_half_list(tensor)):
        return tf.zeros_like(tensor)
    shape = tf.raw_ops.TensorListElementShape(input_handle=tensor, shape_type=tf.int32)
    if capacity is not None:
        return tf.raw_ops.EmptyTensorList(
            element_shape=shape, max_num_elements=capacity, element_dtype=tf.float32
        )
    length = tf.raw_ops.TensorListLength(input_handle=tensor)
    return tf.raw_ops.TensorListReserve(
        element_shape=shape, num_elements=length, element_dtype=tf.float32
    )
