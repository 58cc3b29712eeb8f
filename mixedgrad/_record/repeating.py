"""Running a loop's body, a branch or a called function again, op by op, in the current graph."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._rules.node import Node
from mixedgrad._rules.registry import entry_for, has_effects
from mixedgrad._tf import composites, graphs, rewiring
from mixedgrad._tf.runtime import key_of


def closure(start: Iterable[int], edges: Sequence[set[int]]) -> set[int]:
    reached = set(start)
    pending = list(reached)
    while pending:
        new = edges[pending.pop()] - reached
        reached |= new
        pending.extend(new)
    return reached


def fed_by(start: Iterable[int], reads: Sequence[set[int]]) -> set[int]:
    """The loop variables that depend on these after any number of turns."""
    feeds = [{j for j, inputs in enumerate(reads) if i in inputs} for i in range(len(reads))]
    return closure(start, feeds)


def reads(graph: Any, passes: Callable[[tf.Operation], bool]) -> list[set[int]]:
    """For each output, the inputs that reach it through ops that pass them on."""
    found = {key_of(x): {index} for index, x in enumerate(graph.inputs)}
    for op in rewiring.operations(graph):
        inputs = set().union(*(found.get(key_of(x), ()) for x in op.inputs))
        if inputs and passes(op):
            found.update(dict.fromkeys(map(key_of, op.outputs), inputs))
    return [found.get(key_of(output), set()) for output in graph.outputs]


def inner_graphs(op: tf.Operation) -> list[Any]:
    if op.type in graphs.LOOPS:
        return [graphs.loop_body(op), graphs.loop_condition(op)]
    if op.type in graphs.BRANCHES:
        return graphs.branches(op)
    return [graphs.called_graph(op)] if op.type in graphs.CALLS else []


def _ops_of(outermost: Iterable[Any]) -> list[tf.Operation]:
    return [op for graph in outermost for op in graph.get_operations()]


def _every_op(outermost: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    for op in outermost:
        yield op
        yield from _every_op(_ops_of(inner_graphs(op)))


def _is_the_true_derivative(op: tf.Operation) -> bool:
    """Whether an op with a custom gradient is one of TensorFlow's, which do no more than that."""
    name = graphs.overridden_gradient(op) if op.type == "IdentityN" else None
    return name is not None and composites.is_known_gradient(name)


def _may_write(op: tf.Operation) -> bool:
    return any(has_effects(each.type) for each in _every_op([op]))


def unrepeatable(ops: Sequence[tf.Operation]) -> str | None:
    """What in or among these ops could give a copy of them other values or derivatives."""
    outermost = set(ops)
    for op in _every_op(ops):
        if has_effects(op.type):
            return f"{op.type}, which has side effects"
        is_custom = op.type not in graphs.CALLS and graphs.overridden_gradient(op) is not None
        if is_custom and not (op in outermost and _is_the_true_derivative(op)):
            return "a custom gradient"
    return None


def obstacle(node: Node) -> str | None:
    """Why a second run of what is inside the node could differ, or have other derivatives."""
    bodies = [entry_for(node.type).body(node)] if node.op is None else inner_graphs(node.op)  # type: ignore[misc]
    if (held := unrepeatable(_ops_of(bodies))) is not None:
        return f"{node.type} holds {held}"
    handles = [] if node.op is None else [x for x in node.op.inputs if x.dtype == tf.resource]
    writers = [op for x in handles for op in x.consumers() if _may_write(op)]
    ordered = writers[0].graph.get_operations() if writers else []
    if any(ordered.index(op) > ordered.index(node.op) for op in writers):
        return f"{node.type} reads a variable that has been written since"
    return None


def again(graph: Any, inputs: Sequence[tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    """Copies the graph's ops, and returns the way from each of its tensors to the copy."""
    given = {x.op for x in graph.inputs}
    ops = [op for op in rewiring.operations(graph) if op not in given]
    return copied(ops, dict(zip(map(key_of, graph.inputs), inputs, strict=True)))


def copied(
    ops: Iterable[tf.Operation], inputs: Mapping[int, tf.Tensor]
) -> Callable[[tf.Tensor], tf.Tensor]:
    """The same for some of a graph's ops, given the rest of what they read, by key."""
    values = dict(inputs)
    for op in ops:
        operands = [values[key_of(x)] for x in op.inputs]
        # A copy would keep a rule that reads the original's tensors.
        made = operands if _is_the_true_derivative(op) else graphs.copy_op(op, operands)
        for old, new in zip(op.outputs, made, strict=True):
            new.set_shape(old.shape)
            values[key_of(old)] = new
    return lambda tensor: values[key_of(tensor)]
