"""Fused normalizations, morphology and patches."""

import math
from typing import Any

import tensorflow as tf

from mixedgrad._rules import Adjoint, Op, Takes, example_axis, register
from mixedgrad._rules.equivalents import equivalent
from mixedgrad._rules.linear import linear
from mixedgrad._rules.slopes import unless
from mixedgrad._rules.stock import stock_in_float32
from mixedgrad._rules.unused_rows import is_unused
from mixedgrad._shapes import shape_of
from mixedgrad._vectorize import batching


def _batch_norm(
    op: Op, x: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
) -> list[tf.Tensor | None]:
    layout = op.get_attr("data_format").decode()
    axes = [axis for axis, letter in enumerate(layout) if letter != "C"]
    kept, statistics = [-1 if letter == "C" else 1 for letter in layout], [mean, variance]
    if op.get_attr("is_training"):
        mean = tf.reduce_mean(x, axes)
        variance = tf.reduce_mean(tf.square(x - tf.reshape(mean, kept)), axes)
        count = tf.cast(tf.size(x) // tf.size(mean), x.dtype)
        new, rate = (
            [mean, variance * count / tf.maximum(count - 1, 1)],
            op.get_attr("exponential_avg_factor"),
        )
        statistics = (
            new
            if rate == 1
            else [(1 - rate) * a + rate * b for a, b in zip(statistics, new, strict=True)]
        )
    gain = scale * tf.math.rsqrt(variance + op.get_attr("epsilon"))
    y = (x - tf.reshape(mean, kept)) * tf.reshape(gain, kept) + tf.reshape(shift, kept)
    return [y, *statistics, *[None] * (len(op.outputs) - 3)]


def _batch_norm_kernel(op: Op, *cotangents: Adjoint) -> Any:
    """It ignores the statistics that go in and come out."""
    ignored = any(op.needs[3:]) or any(each is not None for each in cotangents[1:3])
    return None if ignored else stock_in_float32(op, *cotangents)


register(
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
    **equivalent(_batch_norm, first_order=_batch_norm_kernel),
    takes=Takes.OPTIONAL,
    axis=example_axis.batch_norm,
)
# The rule works out again what the saved statistics hold, so they rightly get no adjoint.
register(
    *(f"FusedBatchNormGrad{version}" for version in ("", "V2", "V3")), pullback=stock_in_float32
)


def _local_response(op: Op, x: tf.Tensor) -> tf.Tensor:
    radius, channels = op.get_attr("depth_radius"), tf.range(tf.shape(x)[-1])
    near = tf.cast(tf.abs(channels[:, None] - channels) <= radius, x.dtype)
    energy = op.get_attr("bias") + op.get_attr("alpha") * tf.matmul(tf.square(x), near)
    return x * energy ** -op.get_attr("beta")


def _local_response_kernel(op: Op, cotangent: tf.Tensor) -> tf.Tensor:
    (adjoint,) = stock_in_float32(op, cotangent)
    return unless(is_unused(cotangent))(adjoint)


register(
    "LRN",
    **equivalent(_local_response, first_order=_local_response_kernel),
    axis=example_axis.per_image,
)


def _dilated(op: Op, x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    strides, rates, shape = op.get_attr("strides"), op.get_attr("rates"), shape_of(op.outputs[0])
    for axis, spatial in ((1, 1), (3, 2)):  # Each gather adds an axis of taps.
        length, size = tf.shape(x)[axis], tf.shape(weights)[spatial - 1]
        reach = (shape[spatial] - 1) * strides[spatial] + (size - 1) * rates[spatial] + 1
        starts = tf.range(shape[spatial]) * strides[spatial] - tf.maximum(reach - length, 0) // 2
        taps = starts[:, None] + tf.range(size) * rates[spatial]
        inside = ((taps >= 0) & (taps < length))[(..., *[None] * (2 if axis == 1 else 1))]
        found = tf.gather(x, tf.clip_by_value(taps, 0, length - 1), axis=axis)
        x = tf.where(inside, found, tf.constant(-math.inf, x.dtype))
    return tf.reduce_max(x + weights[:, None], [2, 4])


register(
    "Dilation2D", **equivalent(_dilated, first_order=stock_in_float32), axis=example_axis.per_image
)
register(
    *("ExtractImagePatches", "ExtractVolumePatches"),
    forward=linear,
    batching=batching.per_image(0),
    axis=example_axis.per_image,
)
# Their straight-through rules treat the range as a constant, by design.
register("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", pullback=stock_in_float32)
