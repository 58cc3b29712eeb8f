"""Reading nodes from a graph, which is its own record.

Ops are read when a walk starts, not when they are made: differentiating a loop, a branch or a
call gives it more outputs, and a second derivative has to follow those.
"""

from collections.abc import Callable, Iterable

import tensorflow as tf

from mixedgrad._core import composite_nodes
from mixedgrad._rules.node import Node
from mixedgrad._tf import graphs, rewiring
from mixedgrad._tf.runtime import key_of


def plain_node(op: tf.Operation, key: Callable[[tf.Tensor], int] = key_of) -> Node:
    inputs, outputs = list(op.inputs), list(op.outputs)
    keys = list(map(key, inputs)), list(map(key_of, outputs))
    return Node(op.type, *keys, inputs, outputs, op=op, layer=graphs.noted_layer(op))


def node_of(op: tf.Operation, key: Callable[[tf.Tensor], int] = key_of) -> Node:
    """With the rule that a custom gradient or an override map gave it."""
    node = plain_node(op, key)
    name = None if op.type in graphs.CALLS else graphs.overridden_gradient(op)
    return node if name is None else composite_nodes.overridden_node(node, name)


def nodes_of(graph: tf.Graph) -> list[Node]:
    return [node_of(op) for op in rewiring.operations(graph) if op.inputs]


def capture_aliases(innermost: Iterable[tf.Graph]) -> dict[int, int]:
    """Maps the key of each captured tensor's stand-in to the key of the outermost original."""
    aliases: dict[int, int] = {}
    for graph in innermost:
        for enclosing in reversed(graphs.enclosing_graphs(graph)):
            for outside, inside in graphs.captures(enclosing):
                aliases[key_of(inside)] = aliases.get(key_of(outside), key_of(outside))
    return aliases
