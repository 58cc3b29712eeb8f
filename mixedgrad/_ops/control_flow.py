"""Loops and branches in a graph. Adjoints cross their boundaries in float32."""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._rules import branches, lists, loops, reruns
from mixedgrad._rules.bodies import differentiated_by
from mixedgrad._rules.op import Op
from mixedgrad._rules.registry import Takes, rule
from mixedgrad._rules.stock import stock
from mixedgrad._rules.walker import Adjoint, Walker
from mixedgrad._rules.zeros import dense_or_zeros, zero_adjoint
from mixedgrad._tf import graphs


def _active_variables(op: Op, body: Any, cotangents: Sequence[Adjoint]) -> set[int]:
    """The loop variables that lie, after any number of turns, between a source and a target."""
    reads = op.walker.dependencies(body)
    seeded = (index for index, given in enumerate(cotangents) if given is not None)
    needed = itertools.compress(itertools.count(), op.needs)
    return reruns.closure(seeded, reads) & reruns.fed_by(needed, reads)


def _initial_cotangent(
    loop: tf.Operation, body: Any, index: int, given: Adjoint, walker: Walker
) -> Any:
    value = loop.outputs[index]
    popped = any(user.type == "TensorListPopBack" for user in body.inputs[index].consumers())
    if given is None and popped:
        # A backward loop empties the forward loop's saved values; its second input bounds them.
        return lists.zeros_for(value, walker.options, capacity=loop.inputs[1])
    return dense_or_zeros(given, value, walker.options)


@rule(
    *graphs.LOOPS,
    takes=Takes.AS_GIVEN,
    forward=loops.forward,
    batching=loops.batched,
    only_reads=True,
    slow_in_xla_branch=True,
)
def _loop(op: Op, *cotangents: Adjoint) -> list[Adjoint]:
    loop, walker = op.node.op, op.walker
    assert loop is not None
    body = graphs.loop_body(loop)
    for given_value, result in zip(loop.inputs, loop.outputs, strict=True):
        graphs.copy_handle_data(given_value, result)  # A variable's or a list's dtype.
    # An earlier walk may have added outputs since this one read the op.
    given = [*cotangents, *[None] * (len(loop.outputs) - len(cotangents))]
    active = _active_variables(op, body, given)
    if not active:
        return [None] * len(op.needs)
    active_inputs = {id(body.inputs[index]) for index in active}

    def turn(graph: Any, targets: Any, sources: Any, carried: Any) -> list[Adjoint]:
        # TensorFlow also carries zeros for lists that we have no use for: hand those back.
        used = [index for index, source in enumerate(sources) if id(source) in active_inputs]
        assert len(used) == len(active), "TensorFlow dropped a loop variable that has an adjoint"
        adjoints = walker.pull_through(
            graph, *([values[index] for index in used] for values in (targets, sources, carried))
        )
        results = list(carried)
        for index, adjoint in zip(used, adjoints, strict=True):
            results[index] = dense_or_zeros(adjoint, sources[index], walker.options)
        return results

    carried = [
        _initial_cotangent(loop, body, index, cotangent, walker) if index in active else None
        for index, cotangent in enumerate(given)
    ]
    view = Op(op.node, [index in active for index in range(len(given))], walker)
    with differentiated_by(turn):
        adjoints = stock(view, *carried)
    return [adjoints[index] if index in active else None for index in range(len(op.needs))]


@rule(
    *graphs.BRANCHES,
    takes=Takes.AS_GIVEN,
    forward=branches.forward,
    batching=branches.batched,
    only_reads=True,
)
def _branch(op: Op, *cotangents: Adjoint) -> list[Adjoint]:
    branch_op, walker = op.node.op, op.walker
    assert branch_op is not None
    given = [None if each is None else tf.convert_to_tensor(each) for each in cotangents]
    reached = {
        index
        for graph in graphs.branches(branch_op)
        for inputs, cotangent in zip(walker.dependencies(graph), given, strict=False)
        if cotangent is not None
        for index in inputs
    }
    active = sorted(index for index in reached if op.needs[index + 1])  # Input 0 picks the branch.
    if not active:
        return [None] * len(op.needs)

    def one_branch(graph: Any, targets: Any, sources: Any, seeds: Any) -> list[Adjoint]:
        adjoints = walker.pull_through(graph, targets, [sources[i] for i in active], seeds)
        results = [None] * len(sources)
        for index, adjoint in zip(active, adjoints, strict=True):
            unused = adjoint is None
            results[index] = zero_adjoint(sources[index], walker.options) if unused else adjoint
        return results

    with differentiated_by(one_branch):
        adjoints = stock(op, *given, *[None] * (len(branch_op.outputs) - len(given)))
    return list(adjoints)


@rule("Enter", "Exit", "Merge", "NextIteration", "Switch", takes=Takes.AS_GIVEN)
def _legacy_control_flow(op: Op, *cotangents: Adjoint) -> list[Adjoint]:
    raise NotImplementedError(
        f"A tape needs TensorFlow 2 control flow. Received: a {op.type} op, from version 1. "
        "Call tf.compat.v1.enable_control_flow_v2() before building the graph."
    )
