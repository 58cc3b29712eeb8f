"""Nodes for calls that bring their own backward function."""

import dataclasses
from collections.abc import Callable
from typing import Any

from mixedgrad._rules import declared
from mixedgrad._rules.node import Node
from mixedgrad._rules.walker import Adjoint
from mixedgrad._tf import composites, runtime


def custom_node(node: Node, backward: Callable[..., Any]) -> Node:
    """Gives a call that brought its own `backward` a rule of ours, if we know the call."""
    if isinstance(backward, declared.Announcement):
        return dataclasses.replace(node, type="Declared", attrs=(backward.primitive,))
    known = composites.known_custom_gradient(backward)
    if known is None:
        return dataclasses.replace(node, type="CustomGradient", backward=backward)
    results = 0 if node.op is None else composites.result_count(backward)
    outputs = slice(results or None)
    if known == "Checkpoint":  # Traced while no tape was open. The ops inside are in the graph too.
        keys = node.input_keys[outputs], node.output_keys[outputs]
        return Node("IdentityN", *keys, node.inputs[outputs], node.outputs[outputs], op=node.op)
    return Node(
        known,
        node.input_keys[results:],
        node.output_keys[outputs],
        node.inputs[results:],
        node.outputs[outputs],
        layer=node.layer,
    )


def overridden_node(node: Node, name: str) -> Node:
    """The same for a graph op whose rule was registered under `name`."""
    if (ours := declared.node_in_graph(node, name)) is not None:
        return ours
    registered = runtime.registered_gradient(name)
    backward = composites.custom_backward(registered)
    if backward is not None:
        return custom_node(node, backward)

    def call_registered(*cotangents: Adjoint) -> Any:
        return [None] * len(node.inputs) if registered is None else registered(node.op, *cotangents)

    return dataclasses.replace(node, type="CustomGradient", backward=call_registered)
