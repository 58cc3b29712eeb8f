"""A graph's branch in forward mode, and on many rows at once: each is one new branch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import DIFFERENTIABLE
from mixedgrad._rules.batching import RowBatch, Rows, Value, on_axis
from mixedgrad._rules.op import Op
from mixedgrad._rules.zeros import dense_or_zeros
from mixedgrad._tf import graphs


def _chosen(op: tf.Operation, choice: tf.Tensor, run: Callable[[Any], Any]) -> Any:
    options = [functools.partial(run, graph) for graph in graphs.branches(op)]
    if op.type.endswith("If"):
        return tf.cond(choice, *options)
    return tf.switch_case(choice, options)


def forward(op: Op, _: None, *tangents: tf.Tensor | None) -> list[tf.Tensor | None]:
    branch: Any = op.node.op
    choice, *inputs = branch.inputs
    floats = [index for index, y in enumerate(op.node.outputs) if y.dtype in DIFFERENTIABLE]

    def pushed(graph: Any) -> dict[int, Any]:
        outputs, found = op.walker.push_through(graph, inputs, tangents)
        return {i: dense_or_zeros(found[i], outputs[i], op.walker.options) for i in floats}

    return list(map(_chosen(branch, choice, pushed).get, range(len(op.node.outputs))))


def batched(op: tf.Operation, values: Sequence[Value], batch: RowBatch) -> list[Value] | None:
    """For one that all rows take alike."""
    if (
        isinstance(values[0], Rows)
        or graphs.holds_overridden_gradient(op)
        or any(each.dtype == tf.variant for each in op.inputs)
        or any(each.dtype not in DIFFERENTIABLE for each in op.outputs)
    ):
        return None

    def rows(graph: Any) -> dict[int, tf.Tensor]:
        return dict(enumerate(on_axis(y, 0, batch) for y in batch.through(graph, values[1:])))

    found = _chosen(op, values[0], rows)
    return [Rows(found[index]) for index in range(len(op.outputs))]
