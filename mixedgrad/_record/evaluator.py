"""Running recorded ops again on new values."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import DIFFERENTIABLE
from mixedgrad._rules.node import Node
from mixedgrad._rules.registry import Rerun, entry_for, has_effects
from mixedgrad._tf import graphs, op_defs
from mixedgrad._tf.runtime import key_of


def is_data(value: Any) -> bool:
    """Not a signed integer, which is likely a shape or an index that XLA must know in advance."""
    dtype = value.dtype
    return dtype in DIFFERENTIABLE or dtype.is_unsigned or dtype in (tf.bool, tf.int8)


def is_repeatable(op_type: str, outputs: Sequence[Any]) -> bool:
    """Whether to compute one op's results again is as good as to keep them."""
    entry = entry_for(op_type)
    return (
        not (entry.rerun is Rerun.NEVER or entry.shape_only or op_type in graphs.CONTAINERS)
        and not op_defs.is_stateful(op_type)
        and hasattr(tf.raw_ops, op_type)
        and all(map(is_data, outputs))
    )


def uncopied(
    wanted: Iterable[tf.Operation], again: Container[tf.Operation], copies: Container[int]
) -> dict[tf.Operation, None]:
    """The ops that have no copy yet, each after those that it reads."""
    ordered: dict[tf.Operation, None] = {}
    stack = list(wanted)

    def is_missing(op: tf.Operation) -> bool:
        return op in again and op not in ordered and key_of(op.outputs[0]) not in copies

    while stack:
        earlier = [x.op for x in stack[-1].inputs if is_missing(x.op)]
        if earlier and is_missing(stack[-1]):
            stack.extend(earlier)
        elif is_missing(op := stack.pop()):
            ordered[op] = None
    return ordered


def run_again(node: Node, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """One node's outputs for other inputs of the same dtypes."""
    own = entry_for(node.type).replay
    if own is not None:
        return own(node, inputs)
    if node.op is not None and node.type in graphs.CONTAINERS:
        return graphs.copy_op(node.op, inputs)
    return op_defs.run(node.type, inputs, node.attr)


def _state_of(node: Node) -> str | None:
    """An op in the node that reads or changes state, so that a second run could differ."""
    if node.type == "Call":
        names = [node.attrs[0]]
    elif node.op is not None and node.type in graphs.CONTAINERS:
        names = list(graphs.called_functions(node.op.node_def))
    else:
        return node.type if entry_for(node.type).replay is None and has_effects(node.type) else None
    return next((inner.op for inner in graphs.nested_nodes(names) if has_effects(inner.op)), None)


def replay(nodes: Iterable[Node], changed: Mapping[int, tf.Tensor]) -> dict[int, tf.Tensor]:
    """The new value of every key that depends on the `changed` ones.

    Everything else is as it was recorded: a variable has the value that was read, and a random op
    what it drew. Writes aren't repeated. The results are values, to be given to the nodes' own
    rules: a tape that records a replay doesn't see custom gradients.
    """
    values = dict(changed)
    for node in nodes:
        if values.keys().isdisjoint(node.input_keys) or not node.output_keys:
            continue
        # A custom gradient comes after the ops inside it, which have made its results.
        if (
            node.type != "Call"
            and node.op is None
            and all(key in values for key in node.output_keys)
        ):
            continue
        if op_defs.definition(node.type) is None and entry_for(node.type).replay is None:
            continue  # A function's own op, whose "Call" follows.
        if (stateful := _state_of(node)) is not None:
            raise ValueError(
                f"A replay needs ops that give the same result twice. Received: {stateful}, on "
                "changed inputs. Use a stateless op, such as those in keras.random."
            )
        inputs = [values.get(key, x) for key, x in zip(node.input_keys, node.inputs, strict=True)]
        for key, result in zip(node.output_keys, run_again(node, inputs), strict=True):
            values[key] = changed.get(key, result)
    return values
