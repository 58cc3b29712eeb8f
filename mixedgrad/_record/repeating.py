"""The one test of whether an op may run a second time."""

import enum
import math
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import is_data
from mixedgrad._record.graph_nodes import plain_nodes
from mixedgrad._rules import Node, Rerun, entry_for, has_effects
from mixedgrad._tf import composites, graphs, op_defs


class Purpose(enum.Enum):
    """What the second run is for. No purpose allows side effects."""

    VECTORIZE = enum.auto()  # It takes the place of the first.
    DIFFERENTIATE = enum.auto()  # It must also have the first one's derivatives.
    RECOMPUTE = enum.auto()  # Its results must be as good as the first one's, kept.


def _within(op: tf.Operation | None) -> Iterable[Any]:
    return graphs.nodes_within(op) if op is not None and op.type in graphs.CONTAINERS else ()


def effect_of(op_type: str, op: tf.Operation | None) -> str | None:
    """The type of this op, or of one inside it, if that has side effects."""
    if has_effects(op_type):
        return op_type
    return next((inner.op for inner in _within(op) if has_effects(inner.op)), None)


def _is_stale(op: tf.Operation, until: float) -> bool:
    """Whether a variable that it reads may be written after it, and before the serial `until`."""
    users = (user for x in op.inputs if x.dtype == tf.resource for user in x.consumers())
    since = (user for user in users if graphs.serial(op) < graphs.serial(user) < until)
    return any(effect_of(user.type, user) for user in since)


def _has_custom_gradient(op: tf.Operation) -> bool:
    """A copy would keep a rule that reads the original's tensors."""
    if op.type not in graphs.CALLS and graphs.overridden_gradient(op) is not None:
        return not composites.has_known_gradient(op)
    return any(graphs.overriding_name(x) and x.op not in graphs.CALLS for x in _within(op))


def _can_stand_in(node: Node, until: float) -> bool:
    if node.op is not None and node.type in graphs.CONTAINERS:
        runs_python = any(inner.op == "PyFuncStateless" for inner in _within(node.op))
        return not (runs_python or _is_stale(node.op, until))
    entry = entry_for(node.type)
    return (
        not (entry.rerun is Rerun.NEVER or entry.shape_only or op_defs.is_stateful(node.type))
        and op_defs.can_run(node.type)
        and all(map(is_data, node.outputs))
    )


def obstacle(nodes: Iterable[Node], purpose: Purpose, until: float = math.inf) -> str | None:
    """What keeps one of the nodes from running again, before the op with the serial `until`."""
    for node in nodes:
        if (effect := effect_of(node.type, node.op)) is not None:
            return f"{effect}, which has side effects"
        if purpose is Purpose.DIFFERENTIATE and _has_custom_gradient(node.op):
            return "a custom gradient"
        if purpose is Purpose.RECOMPUTE and not _can_stand_in(node, until):
            return f"{node.type}, whose result has to be kept"
    return None


def obstacle_within(node: Node) -> str | None:
    """The same for the ops in a loop, a branch or a call, to be differentiated one by one."""
    body: Any = entry_for(node.type).body
    inner = [body(node)] if node.op is None else graphs.inner_graphs(node.op)
    inside = plain_nodes(op for graph in inner for op in graph.get_operations())
    if (held := obstacle(inside, Purpose.DIFFERENTIATE)) is not None:
        return f"{node.type} holds {held}"
    if node.op is not None and _is_stale(node.op, math.inf):
        return f"{node.type} reads a variable that has been written since"
    return None
