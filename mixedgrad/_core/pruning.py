"""Finding the steps that lie between sources and targets."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._core import graph_nodes
from mixedgrad._dtypes import DIFFERENTIABLE
from mixedgrad._rules.node import Node, Step
from mixedgrad._rules.registry import entry_for
from mixedgrad._tf import runtime
from mixedgrad._tf.runtime import key_of


def carries_adjoint(value: Any) -> bool:
    dtype = value.dtype
    if dtype in DIFFERENTIABLE or dtype == tf.resource:
        return True
    return dtype == tf.variant and (not isinstance(value, tf.Tensor) or runtime.is_trainable(value))


def differentiable_keys(node: Node) -> list[int]:
    """The keys of the outputs that can have an adjoint."""
    pairs = zip(node.output_keys, node.outputs, strict=True)
    return [key for key, output in pairs if carries_adjoint(output)]


def prune(
    nodes: Iterable[Node], targets: Iterable[int | None], sources: Iterable[int | None]
) -> list[Step]:
    """The steps from `sources` to `targets`, in the order in which they ran."""
    sources = set(sources)
    live, candidates = set(sources), []
    for node in nodes:
        if live.isdisjoint(node.input_keys) or entry_for(node.type).cut:
            # A composite call is recorded after the ops inside it, and overrules them.
            live.difference_update(key for key in node.output_keys if key not in sources)
        else:
            candidates.append(Step(node, [key in live for key in node.input_keys]))
            live.update(differentiable_keys(node))
    wanted, steps = live.intersection(targets), []
    for step in reversed(candidates):
        node = step.node
        if not wanted.isdisjoint(node.output_keys):
            steps.append(step)
            wanted.difference_update(node.output_keys)
            wanted.update(
                key for key, need in zip(node.input_keys, step.needs, strict=True) if need
            )
    return steps[::-1]


class Body(NamedTuple):
    """The steps inside a called function, and its own keys for the call's inputs and outputs."""

    steps: list[Step]
    input_keys: Sequence[int]
    output_keys: Sequence[int]


def body_of(step: Step) -> Body | None:
    read = entry_for(step.node.type).body
    if read is None:
        return None
    graph = read(step.node)
    inputs, outputs = list(map(key_of, graph.inputs)), list(map(key_of, graph.outputs))
    sources = [key for key, need in zip(inputs, step.needs, strict=True) if need]
    return Body(prune(graph_nodes.nodes_of(graph), outputs, sources), inputs, outputs)


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps, with each call's replaced by those inside it."""
    for step in steps:
        body = body_of(step)
        yield from [step] if body is None else flattened(body.steps)
