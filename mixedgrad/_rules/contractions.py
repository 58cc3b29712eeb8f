"""Matrix products and convolutions: the only rules that may run a half-precision kernel.

On a CPU they run in float32 like every other rule: CPU kernels sum narrow for some shapes, and
few CPUs have half arithmetic. On an accelerator the half kernels are what mixed precision is for,
so the cotangent is rounded for the one kernel, in float16 after scaling by a power of two.
"""

import math
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import HALF, widen
from mixedgrad._rules.op import Adjoint, Op
from mixedgrad._rules.table import rule, stock
from mixedgrad._shapes import as_vector, shape_of, size_of
from mixedgrad._tf import runtime

# Half of float16's largest power of two, which leaves room for the rounding of the cotangent.
_LOG2_LIMIT = 15.0


def _log2_peak(tensor: tf.Tensor) -> tf.Tensor:
    peak = tf.reduce_max(tf.abs(tf.stop_gradient(tensor)))
    return tf.math.log(tf.maximum(widen(peak), 2.0**-126)) / math.log(2)


def _scale(cotangent: tf.Tensor, log2_gain: Any) -> tf.Tensor:
    """The largest power of two under which neither the cotangent nor its image can overflow."""
    exponent = tf.floor(_LOG2_LIMIT - _log2_peak(cotangent) - tf.maximum(log2_gain, 0.0))
    # An inf or NaN is left as it is, to reach the optimizer.
    exponent = tf.where(tf.math.is_finite(exponent), tf.clip_by_value(exponent, -126, 126), 0.0)
    return tf.bitcast((tf.cast(exponent, tf.int32) + 127) * 2**23, tf.float32)


def _log2_terms(op: Op, index: int) -> tf.Tensor:
    """Bounds the number of products summed in one element of input `index`'s adjoint."""
    sizes = [
        tf.math.log(tf.maximum(tf.cast(size_of(shape_of(value)), tf.float32), 1.0)) / math.log(2)
        for value in (*op.inputs, op.outputs[0])
    ]
    if op.type.startswith("Conv"):
        channels = tf.math.log(tf.cast(shape_of(op.inputs[1])[-2:], tf.float32)) / math.log(2)
        return sizes[1] - channels[0] if index == 0 else sizes[2] - channels[1]
    # Each axis of the product belongs to at least two of the three tensors.
    return tf.add_n(sizes) / 2 - sizes[index]


def _has_half_kernel(op: Op) -> bool:
    if op.type != "Einsum":
        return op.inputs[0].dtype == op.inputs[1].dtype == op.outputs[0].dtype
    groups = op.get_attr("equation").decode().replace("->", ",").split(",")
    shared = all(sum(label in group for group in groups) > 1 for label in "".join(groups))
    return len(groups) == 3 and shared


def _transposed(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    """The wanted adjoints alone. For a convolution, TensorFlow's rule always computes both."""
    if op.type != "Conv2D":
        adjoints = stock(op, cotangent)
        return list(adjoints) if isinstance(adjoints, list | tuple) else [adjoints]
    names = ("strides", "padding", "explicit_paddings", "dilations", "data_format")
    shared = {"out_backprop": cotangent} | {name: op.get_attr(name) for name in names}
    sizes = [as_vector(shape_of(value)) for value in op.node.inputs]
    return [
        tf.raw_ops.Conv2DBackpropInput(input_sizes=sizes[0], filter=op.inputs[1], **shared)
        if op.needs[0]
        else None,
        tf.raw_ops.Conv2DBackpropFilter(input=op.inputs[0], filter_sizes=sizes[1], **shared)
        if op.needs[1]
        else None,
    ]


def _rescaled(op: Op, cotangent: tf.Tensor, index: int) -> tf.Tensor:
    scale = _scale(cotangent, _log2_peak(op.inputs[1 - index]) + _log2_terms(op, index))
    only = Op(op.node, [index == 0, index == 1], op.walker)
    return widen(_transposed(only, tf.cast(cotangent * scale, tf.float16))[index]) / scale


@rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "Conv3D")
def _contraction(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    dtype, options = op.outputs[0].dtype, op.walker.options
    if dtype not in HALF:
        mixed = op.inputs[0].dtype in HALF or op.inputs[-1].dtype in HALF
        return _transposed(op.widened([cotangent]) if mixed else op, cotangent)
    rescale = dtype == tf.float16 and options.rescale
    # A stock tape that records us would differentiate the scaled values in float16, and overflow.
    if (
        options.half_kernels
        and _has_half_kernel(op)
        and not (rescale and runtime.stock_tape_is_recording())
    ):
        if rescale:
            return [_rescaled(op, cotangent, i) if op.needs[i] else None for i in range(2)]
        return _transposed(op, tf.cast(cotangent, dtype))
    if dtype == tf.float16 and not rescale:
        cotangent = widen(tf.cast(cotangent, dtype))
    return _transposed(op.widened([cotangent]), cotangent)


@rule("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3", outputs=True, raw=True)
def _fused_recurrence(op: Op, *cotangents: Adjoint) -> Any:
    # cuDNN's saved workspace is opaque and belongs to the half kernel, so this can't be widened.
    # Nothing bounds a recurrence's gain either, so the cotangents keep the loss's scale.
    rounded = [
        tf.zeros_like(output) if cotangent is None else tf.cast(cotangent, output.dtype)
        for cotangent, output in zip(cotangents, op.outputs, strict=True)
    ]
    return stock(op, *rounded)
