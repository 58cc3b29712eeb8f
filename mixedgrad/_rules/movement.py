"""Ops that move, select or convert values without computing on them."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from mixedgrad._dtypes import DIFFERENTIABLE, cast, wide_dtype
from mixedgrad._rules.declared import declared
from mixedgrad._rules.op import Op
from mixedgrad._rules.table import rule, stock
from mixedgrad._rules.walker import Adjoint
from mixedgrad._shapes import as_vector, join, shape_of
from mixedgrad._tf import graphs, xla

# TensorFlow's rules for these read no more than the shape of a floating input, so they run on a
# float32 cotangent as they are.
rule(
    *("AvgPool", "AvgPool3D", "ConcatV2", "Cumsum", "GatherNd", "GatherV2", "Pad", "PadV2"),
    *("MirrorPad", "ReverseV2", "StridedSlice", "Tile"),
)(stock)

rule("Neg", "Pack", "Unpack", inputs=())(stock)
rule("Split", inputs=(0,))(stock)


@rule("Slice", inputs=(1,))
def _slice(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    begin, shape = op.inputs[1], as_vector(shape_of(op.inputs[0]))
    if graphs.under_xla() and tf.get_static_value(begin) is None:  # XLA pads only by constants.
        written = xla.written_into(tf.zeros(shape, cotangent.dtype), cotangent, begin)
        return [declared(written, _Unsliced(), [cotangent, begin], op.walker), None, None]
    after = tf.cast(shape - as_vector(shape_of(op.outputs[0])), begin.dtype) - begin
    return [tf.pad(cotangent, tf.stack([begin, after], 1)), None, None]


@dataclasses.dataclass(frozen=True)
class _Unsliced:
    def pull_back(self, op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
        piece, begin = op.inputs
        return [tf.slice(cotangent, begin, tf.cast(as_vector(shape_of(piece)), begin.dtype)), None]


@rule("Identity", "ReadVariableOp", "_EagerConst", inputs=(), raw=True)
def _identity(op: Op, cotangent: Adjoint) -> list[Adjoint]:
    return [cotangent]


@rule("IdentityN", inputs=(), raw=True)
def _identities(op: Op, *cotangents: Adjoint) -> list[Adjoint]:
    return list(cotangents)


@rule("Cast", inputs=(), raw=True)
def _cast(op: Op, cotangent: Adjoint) -> list[Adjoint]:
    # Between float32 and a half dtype this does nothing: a master weight gets the wide adjoint.
    dtype = op.inputs[0].dtype
    if dtype not in DIFFERENTIABLE:
        return [None]
    if cotangent.dtype.is_complex and not dtype.is_complex:
        cotangent = tf.math.real(tf.convert_to_tensor(cotangent))
    return [cast(cotangent, wide_dtype(dtype))]


@rule("Reshape", "ExpandDims", "Squeeze", inputs=())
def _reshape(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    adjoint = tf.reshape(cotangent, as_vector(shape_of(op.inputs[0])))
    return [adjoint, None][: len(op.inputs)]


@rule("Transpose", inputs=(1,))
def _transpose(op: Op, cotangent: tf.Tensor) -> Any:
    # XLA needs a constant here, and a computed one stops being that when a loop saves it.
    order = tf.get_static_value(op.inputs[1])
    if order is None:
        return stock(op, cotangent)
    return [tf.transpose(cotangent, as_vector(np.argsort(order % max(len(order), 1)))), None]


@rule("ResourceGather")
def _gather_rows(op: Op, cotangent: tf.Tensor) -> Any:
    if op.get_attr("batch_dims"):
        raise LookupError(
            "ResourceGather has a gradient only with batch_dims=0. Received: "
            f"batch_dims={op.get_attr('batch_dims')}. Use tf.gather on the variable's value."
        )
    shape = shape_of(op.inputs[0])
    indices = tf.reshape(op.inputs[1], [-1])
    values = tf.reshape(cotangent, as_vector(join(shape_of(indices), shape[1:])))
    return [tf.IndexedSlices(values, indices, as_vector(shape)), None]
