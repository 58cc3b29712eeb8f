"""The steps inside a loop's body, a branch or a called function, on new values."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._record import graph_nodes, repeating
from mixedgrad._record.pruning import prune
from mixedgrad._rules.node import Step
from mixedgrad._tf.runtime import key_of


class Rerun(NamedTuple):
    """The steps keep the graph's own keys, and hold the new tensors."""

    steps: list[Step]
    input_keys: list[int]
    output_keys: list[int]
    outputs: list[tf.Tensor]


def rerun(graph: Any, inputs: Sequence[tf.Tensor], needs: Sequence[bool]) -> Rerun:
    input_keys, output_keys = list(map(key_of, graph.inputs)), list(map(key_of, graph.outputs))
    steps = prune(graph_nodes.nodes_of(graph), output_keys, itertools.compress(input_keys, needs))
    copy_of = repeating.again(graph, inputs)

    def copied(step: Step) -> Step:
        node = step.node
        inputs, outputs = list(map(copy_of, node.inputs)), list(map(copy_of, node.outputs))
        op = outputs[0].op if node.op is not None and node.type != "IdentityN" else None
        return Step(dataclasses.replace(node, inputs=inputs, outputs=outputs, op=op), step.needs)

    return Rerun(
        list(map(copied, steps)), input_keys, output_keys, list(map(copy_of, graph.outputs))
    )
