"""Fused cross entropies, whose second output is their slope, and the test for the top k."""

import functools
from typing import Any

import tensorflow as tf

from mixedgrad._ops.activations import through_softmax
from mixedgrad._rules import Adjoint, Op, Takes, example_axis, register, slicing
from mixedgrad._rules.broadcasting import unbroadcast
from mixedgrad._rules.products import guarded
from mixedgrad._shapes import as_vector, shape_of


def _by_logits(op: Op) -> tf.Tensor:
    """The kernel gives softmax - labels, which is the slope only if the labels sum to 1."""
    slope, labels = op.outputs[1], op.inputs[1]
    if labels.dtype.is_integer:
        return slope
    return slope + (tf.reduce_sum(labels, -1, keepdims=True) - 1) * (slope + labels)


def _tangents(op: Op, logits: tf.Tensor | None, labels: tf.Tensor | None) -> list[tf.Tensor]:
    wide, losses, slopes = op.widened(), [], []
    if logits is not None:
        losses.append(guarded(logits, _by_logits(wide)))
        slopes.append(through_softmax(tf.nn.softmax(wide.inputs[0]), logits))
    if labels is not None:
        losses.append(guarded(labels, -tf.nn.log_softmax(wide.inputs[0])))
        slopes.append(-labels)
    slope = tf.broadcast_to(functools.reduce(tf.add, slopes), as_vector(shape_of(op.outputs[1])))
    return [tf.reduce_sum(functools.reduce(tf.add, losses), -1), slope]


def _pullback(op: Op, by_loss: tf.Tensor, by_slope: tf.Tensor | None) -> list[Adjoint]:
    wide, weights = op.widened([by_loss]), tf.expand_dims(by_loss, -1)
    logits = guarded(weights, _by_logits(wide)) if op.needs[0] else None
    labels = guarded(weights, -tf.nn.log_softmax(wide.inputs[0])) if op.needs[1] else None
    if by_slope is not None:
        logits = (
            None
            if logits is None
            else logits + through_softmax(tf.nn.softmax(wide.inputs[0]), by_slope)
        )
        labels = None if labels is None else labels - by_slope
    if op.inputs[1].dtype.is_integer:
        return [logits, None]
    return [
        None if adjoint is None else unbroadcast(adjoint, value, adjoint)
        for adjoint, value in zip((logits, labels), op.inputs, strict=True)
    ]


_BOTH: dict[str, Any] = {
    "pullback": _pullback,
    "takes": Takes.OPTIONAL,
    "forward": _tangents,
    "axis": example_axis.per_image_of(0, 1),
    "slicing": slicing.ANY,
}
register("InTopKV2", slicing=slicing.Slicing([0, 1], example_axis.per_image_of(0, 1)))
register("SoftmaxCrossEntropyWithLogits", **_BOTH)
register("SparseSoftmaxCrossEntropyWithLogits", **_BOTH, indices=1)
