"""Pooling."""

from typing import Any

import numpy as np
import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._half_kernels import scaled_rules
from mixedgrad._rules import Adjoint, Op, Saves, example_axis, register, rule, slicing
from mixedgrad._rules.equivalents import equivalent
from mixedgrad._rules.linear import linear, linear_in
from mixedgrad._rules.slopes import where
from mixedgrad._rules.stock import no_rule_error, stock, stock_in_float32
from mixedgrad._shapes import as_vector, dims_of, shape_of, size_of
from mixedgrad._taylor.series_rules import termwise
from mixedgrad._tf import graphs
from mixedgrad._vectorize import batching


def _window(op: Op) -> tuple[list[int], list[int]]:
    if op.type.endswith("V2"):
        sizes, strides = (tf.get_static_value(each) for each in op.inputs[-2:])
        if sizes is None or strides is None:
            raise no_rule_error(op)
        return sizes.tolist(), strides.tolist()
    return list(op.get_attr("ksize")), list(op.get_attr("strides"))


def _at_maxima(op: Op, x: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    """Each window's element of `vector` at which `x` has its first maximum."""
    padding, (sizes, strides) = op.get_attr("padding"), _window(op)
    pooled = op.outputs[0] if "Grad" not in op.type else op.inputs[1]
    x = tf.stop_gradient(x)
    # TensorFlow's kernel for this gives zeros if its result fits in its input's memory, and under
    # XLA it compares only the first 8 bits of each value.
    size, pooled_size = (each.shape[1:].num_elements() for each in (x, pooled))
    shrinks = None not in (size, pooled_size) and pooled_size < size
    if len(sizes) == 4 and shrinks and padding != b"EXPLICIT" and not graphs.under_xla():
        return tf.raw_ops.MaxPoolGradGrad(
            orig_input=x,
            orig_output=tf.stop_gradient(widen(pooled)),
            grad=vector,
            ksize=sizes,
            strides=strides,
            padding=padding,
            data_format=op.get_attr("data_format"),
        )
    if x.shape.rank is None:
        x, vector = (tf.ensure_shape(each, [None] * len(sizes)) for each in (x, vector))
    for axis in reversed(range(len(sizes))):  # The last axis first, as kernels break ties.
        size, stride, length = sizes[axis], strides[axis], dims_of(x)[axis]
        if size == stride == 1:
            continue
        count = (pooled.shape.rank and pooled.shape[axis]) or shape_of(pooled)[axis]
        before = tf.maximum((count - 1) * stride + size - length, 0) // 2
        if padding == b"EXPLICIT":
            before = op.get_attr("explicit_paddings")[2 * axis]
        # Repeating an edge changes no maximum, and so stands in for padding.
        taps = tf.range(count)[:, None] * stride + tf.range(size) - before
        taps = tf.clip_by_value(taps, 0, length - 1)
        windows = tf.gather(x, taps, axis=axis)
        first = tf.one_hot(
            tf.argmax(windows, axis + 1), size, on_value=True, off_value=False, axis=axis + 1
        )
        vector = tf.reduce_sum(where(first)(tf.gather(vector, taps, axis=axis)), axis + 1)
        x = tf.reduce_max(windows, axis + 1)
    return vector


def _max_pool_tangent(op: Op, tangent: tf.Tensor, *_: None) -> tf.Tensor:
    return _at_maxima(op, op.widened().inputs[0], tangent)


def _in_two_poolings(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    """A CPU's 3-D kernel gives the whole cotangent to everything within 1e-5 of the maximum."""
    if graphs.under_xla():
        return stock_in_float32(op, cotangent)
    x = tf.ensure_shape(tf.stop_gradient(op.widened([cotangent]).inputs[0]), [None] * 5)
    channels_first = op.get_attr("data_format") == b"NCDHW"
    order = [0, 2, 3, 4, 1] if channels_first else [0, 1, 2, 3, 4]
    sizes, strides = ([each[axis] for axis in order] for each in _window(op))
    x, cotangent = (
        tf.transpose(each, order) if channels_first else each for each in (x, cotangent)
    )
    (batch, depth, *image), (_, steps, *smaller) = (
        dims_of(x),
        dims_of(tf.ensure_shape(cotangent, [None] * 5)),
    )
    padding = op.get_attr("padding")
    within = {"ksize": [1, *sizes[2:]], "strides": [1, *strides[2:]], "padding": padding}
    across = {"ksize": [*sizes[:2], 1, 1], "strides": [*strides[:2], 1, 1], "padding": padding}
    slices = tf.reshape(x, as_vector([batch * depth, *image]))
    pooled = tf.raw_ops.MaxPool(input=slices, **within)
    columns = tf.reshape(pooled, as_vector([batch, depth, 1, size_of(smaller)]))
    adjoint = tf.raw_ops.MaxPoolGrad(
        orig_input=columns,
        orig_output=tf.raw_ops.MaxPool(input=columns, **across),
        grad=tf.reshape(cotangent, as_vector([batch, steps, 1, size_of(smaller)])),
        **across,
    )
    adjoint = tf.reshape(adjoint, as_vector([batch * depth, *smaller]))
    adjoint = tf.raw_ops.MaxPoolGrad(orig_input=slices, orig_output=pooled, grad=adjoint, **within)
    adjoint = tf.reshape(adjoint, as_vector([batch, depth, *image]))
    return [tf.transpose(adjoint, np.argsort(order)) if channels_first else adjoint]


_POOL: dict[str, Any] = {
    "batching": batching.per_image(0),
    "axis": example_axis.pooled_from(0),
    "slicing": slicing.FIRST,
}
_MAX_POOL = _POOL | {"forward": _max_pool_tangent, "taylor": termwise}
register("MaxPool", scaled=scaled_rules.selected, selects=True, **_MAX_POOL)
register("MaxPoolV2", selects=True, **_MAX_POOL)
register("MaxPool3D", pullback=_in_two_poolings, scaled=scaled_rules.selected, **_MAX_POOL)


@rule(
    *("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad"),
    saves=Saves.INPUTS,
    forward=linear_in(2),
    batching=batching.per_image(0, 1, 2),
    axis=example_axis.pooled_from(0, 1, 2),
    slicing=slicing.Slicing([0, 1, 2]),
)
def _max_pool_again(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    x = op.widened([cotangent]).inputs[0]
    return [
        tf.zeros_like(x) if op.needs[0] else None,
        None,
        _at_maxima(op, x, cotangent),
        None,
        None,
    ][: len(op.inputs)]


register(
    "MaxPoolGradGrad",
    forward=linear_in(2),
    batching=batching.per_image(0, 1, 2),
    axis=example_axis.pooled_from(0, 1, 2),
)


def _at_argmax(op: Op, x: tf.Tensor) -> list[tf.Tensor | None]:
    if op.get_attr("include_batch_in_index"):
        return [tf.gather(tf.reshape(x, [-1]), op.outputs[1]), None]
    return [tf.gather(tf.reshape(x, [tf.shape(x)[0], -1]), op.outputs[1], batch_dims=1), None]


register("MaxPoolWithArgmax", **equivalent(_at_argmax), axis=example_axis.pooled_from(0))
register("AvgPool", "AvgPool3D", pullback=stock, saves=Saves.INPUTS, forward=linear, **_POOL)
register(
    *("AvgPoolGrad", "AvgPool3DGrad"),
    saves=Saves.SHAPES,
    forward=linear,
    batching=batching.per_image(1, sizes=0),
    axis=example_axis.pooled_from(1),
    slicing=slicing.Slicing([1], sizes=0),
)
