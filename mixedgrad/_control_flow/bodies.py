"""The steps inside a loop's body, a branch or a called function, on new values."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._record.evaluator import evaluate_graph
from mixedgrad._record.pruning import Body, inside
from mixedgrad._rules import Step
from mixedgrad._tf.runtime import key_of


def rerun(
    graph: Any, inputs: Sequence[tf.Tensor], needs: Sequence[bool]
) -> tuple[Body, list[tf.Tensor]]:
    """And the new outputs. The steps keep the graph's own keys, and hold the new tensors."""
    body = inside(graph, itertools.compress(itertools.count(), needs))
    values = evaluate_graph(graph, inputs)

    def copied(step: Step) -> Step:
        node = step.node
        inputs, outputs = ([values[key_of(x)] for x in xs] for xs in (node.inputs, node.outputs))
        op = outputs[0].op if node.op is not None and node.type != "IdentityN" else None
        return Step(dataclasses.replace(node, inputs=inputs, outputs=outputs, op=op), step.needs)

    copies = body._replace(steps=list(map(copied, body.steps)))
    return copies, [values[key] for key in body.output_keys]
