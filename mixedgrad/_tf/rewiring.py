"""Changing which tensors a graph's ops read, after the ops were made."""

import dataclasses
from collections.abc import Iterator, Sequence

import tensorflow as tf

from mixedgrad._tf import graphs
from mixedgrad._tf.private import private
from mixedgrad._tf.runtime import key_of

private(
    "tensorflow",
    *("Operation._add_control_inputs", "Operation._set_device", "Operation._update_input"),
    "Graph._create_op_internal",
)


@dataclasses.dataclass
class _Changes:
    originals: dict[int, int] = dataclasses.field(default_factory=dict)
    late: set[tf.Operation] = dataclasses.field(default_factory=set)  # Made after their readers.


def _changes(graph: tf.Graph) -> _Changes:
    graph._mixedgrad_changes = getattr(graph, "_mixedgrad_changes", None) or _Changes()
    return graph._mixedgrad_changes


def originals(graph: tf.Graph) -> dict[int, int]:
    """For the key of each tensor that a clone made, the key of the one that it stands for."""
    return _changes(graph).originals


def clone(
    op: tf.Operation, inputs: Sequence[tf.Tensor], after: Sequence[tf.Tensor] = ()
) -> tf.Operation:
    """`op` again on the same device, with inputs of the same values. No stock tape hears of it."""
    graph, node = op.graph, op.node_def
    attrs = {name: value for name, value in node.attr.items() if name != "_class"}
    with graph.control_dependencies(after):
        made = graph._create_op_internal(
            op.type, list(inputs), name=f"{op.name}/again", attrs=attrs, compute_device=False
        )
    made._set_device(node.device)
    graphs.note_layer(made, graphs.noted_layer(op))
    known = originals(graph)
    for old, new in zip(op.outputs, made.outputs, strict=True):
        if old.dtype in (tf.variant, tf.resource):
            graphs.copy_handle_data(old, new)
        known[key_of(new)] = known.get(key_of(old), key_of(old))
    return made


def order_like(copy: tf.Operation, op: tf.Operation, writers: Sequence[tf.Operation]) -> None:
    """Has `copy` read variables between the same writes as `op`, not after all that exist."""
    later = [each for each in writers if graphs.serial(each) > graphs.serial(op)]
    if later:
        op.graph.experimental_acd_manager.run_independently(copy)
        copy._add_control_inputs([each for each in writers if each not in later])
    for writer in later:
        writer._add_control_inputs([copy])


def redirect(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def note_as_late(graph: tf.Graph, ops: Sequence[tf.Operation]) -> None:
    _changes(graph).late.update(ops)


def _added_to_loops(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """Differentiating a loop gives it new inputs: the lists in which it saves its values."""
    found: set[tf.Operation] = set()
    loops = [op for op in ops if op.type in graphs.LOOPS]
    positions = {op: index for index, op in enumerate(ops)} if loops else {}
    for loop in loops:
        readers = [loop]
        while readers:
            later = {x.op for x in readers.pop().inputs if positions.get(x.op, 0) > positions[loop]}
            readers += later
            found |= later
    return found


def operations(graph: tf.Graph, start: int = 0, stop: int | None = None) -> list[tf.Operation]:
    """The ops that were made between two positions, each after those that it reads."""
    ops = graph.get_operations()[start:stop]
    waiting = _changes(graph).late.intersection(ops) | _added_to_loops(ops)
    if not waiting:
        return ops
    late, ordered = set(waiting), []

    def unplaced_inputs(op: tf.Operation) -> Iterator[tf.Operation]:
        return (x.op for x in op.inputs if x.op in waiting)

    for op in ops:
        stack = [op] if op in waiting or op not in late else []
        while stack:
            waiting.discard(stack[-1])
            earlier = next(unplaced_inputs(stack[-1]), None)
            if earlier is None:
                ordered.append(stack.pop())
            else:
                stack.append(earlier)
    return ordered
