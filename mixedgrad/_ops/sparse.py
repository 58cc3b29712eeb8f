"""Sparse and ragged tensors, and other ops whose choice of elements only a run can tell."""

import tensorflow as tf

from mixedgrad._dtypes import DIFFERENTIABLE
from mixedgrad._rules import Adjoint, Op, Saves, register, rule
from mixedgrad._rules.equivalents import equivalent
from mixedgrad._rules.products import guarded
from mixedgrad._rules.stock import no_rule_error


def _rearranged(op: Op, *inputs: tf.Tensor) -> list[tf.Tensor | None]:
    """Runs the op on its elements' numbers, to learn where each result comes from. 0 is a zero."""
    floating = [x for x in inputs if x.dtype in DIFFERENTIABLE]
    elements = tf.concat(
        [tf.zeros([1], floating[0].dtype), *(tf.reshape(x, [-1]) for x in floating)], 0
    )
    numbered, start = [], tf.constant(1, tf.int64)
    for x in inputs:
        if x.dtype in DIFFERENTIABLE:
            size = tf.size(x, tf.int64)
            x, start = tf.reshape(tf.range(start, start + size), tf.shape(x)), start + size
        numbered.append(x)
    return [
        tf.gather(elements, numbers) if output.dtype in DIFFERENTIABLE else None
        for numbers, output in zip(op.run(numbered), op.node.outputs, strict=True)
    ]


register(
    *("RaggedTensorToTensor", "SparseAddGrad", "SparseConcat", "SparseSplit", "StatelessShuffle"),
    *("SparseFillEmptyRows", "SparseSlice"),
    **equivalent(_rearranged),
)


@rule("SparseSoftmax", saves=Saves.OUTPUTS)
def _sparse_softmax(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    shares = op.widened([cotangent]).outputs[0]
    rows = tf.raw_ops.UniqueV2(x=op.inputs[0][:, :-1], axis=[0])[1]
    means = tf.math.unsorted_segment_sum(guarded(cotangent, shares), rows, tf.size(rows))
    return [None, guarded(cotangent - tf.gather(means, rows), shares), None]


@rule("SparseSparseMaximum", "SparseSparseMinimum")
def _without_rule(op: Op, *cotangents: Adjoint) -> list[Adjoint]:
    """TensorFlow registers a placeholder for these, which fails with a `TypeError`."""
    raise no_rule_error(op)
