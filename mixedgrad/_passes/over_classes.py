"""Ops that reduce over a head's classes, as sums and maxima, of which a loop can take parts.

Slicing the classes takes three loops where slicing the tokens takes one. In return a loop needs
only its own columns of the kernel, and doesn't mind what is done along the tokens.
"""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._tf import graphs

Parts = Sequence[tf.Tensor] | None


def _shifted(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The largest logits, how far each lies below them, and the sums of those powers."""
    largest = tf.reduce_max(logits, -1, keepdims=True)
    below = logits - largest
    return largest, below, tf.reduce_sum(tf.exp(below), -1, keepdims=True)


def _softmax(op: tf.Operation) -> Parts:
    _, below, total = _shifted(widen(op.inputs[0]))
    result = tf.exp(below) / total if op.type == "Softmax" else below - tf.math.log(total)
    return [tf.cast(result, op.outputs[0].dtype)]


def _at_labels(logits: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Where each label is, its logit, and whether it is a class at all."""
    classes = tf.range(logits.shape[1], dtype=labels.dtype)
    is_label = tf.equal(labels[:, None], classes)
    picked = tf.reduce_sum(tf.where(is_label, logits, tf.zeros([], logits.dtype)), -1)
    return is_label, picked, (labels >= 0) & (labels < logits.shape[1])


def _sparse_cross_entropy(op: tf.Operation) -> Parts:
    logits, labels = widen(op.inputs[0]), op.inputs[1]
    largest, below, total = _shifted(logits)
    is_label, picked, is_valid = _at_labels(logits, labels)
    # For a label that is no class, the kernel raises on a CPU, as `gather` does. Else it gives NaN.
    zeros = tf.gather(tf.zeros(logits.shape[1], logits.dtype), labels)
    total += tf.where(is_valid, zeros, math.nan)[:, None]
    loss = tf.math.log(total[:, 0]) + (largest[:, 0] - picked)
    slope = tf.exp(below) / total - tf.cast(is_label, logits.dtype)
    return [tf.cast(each, op.outputs[0].dtype) for each in (loss, slope)]


def _cross_entropy(op: tf.Operation) -> Parts:
    logits, labels = map(widen, op.inputs)
    _, below, total = _shifted(logits)
    loss = tf.reduce_sum(labels * (tf.math.log(total) - below), -1)
    return [tf.cast(each, op.outputs[0].dtype) for each in (loss, tf.exp(below) / total - labels)]


def _argmax(op: tf.Operation) -> Parts:
    """One integer has each score's bits above its place, so the largest tells both."""
    scores, axis = widen(op.inputs[0]), tf.get_static_value(op.inputs[1])
    if scores.dtype != tf.float32 or axis not in (-1, scores.shape.rank - 1):
        return None
    bits, last = tf.bitcast(scores, tf.int32), scores.shape[-1] - 1
    ordered = tf.where(bits < 0, -(bits & tf.int32.max), bits)
    keys = tf.cast(ordered, tf.int64) * 2**32 + tf.range(last, -1, -1, tf.int64)
    return [tf.cast(last - (tf.reduce_max(keys, -1) & (2**32 - 1)), op.outputs[0].dtype)]


def _in_top_k(op: tf.Operation) -> Parts:
    scores, labels, count = op.inputs
    is_label, picked, is_valid = _at_labels(scores, labels)
    above = tf.reduce_sum(tf.cast((scores > picked[:, None]) & ~is_label, count.dtype), -1)
    # XLA looks at the label's score alone, and TensorFlow's kernels at all.
    is_finite = tf.math.is_finite(picked[:, None] if graphs.under_xla() else scores)
    return [(above < count) & is_valid & tf.reduce_all(is_finite, -1)]


# For ops whose inputs have known shapes.
IN_PARTS: dict[str, Callable[[tf.Operation], Parts]] = {
    "ArgMax": _argmax,
    "InTopKV2": _in_top_k,
    "LogSoftmax": _softmax,
    "Softmax": _softmax,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
}
