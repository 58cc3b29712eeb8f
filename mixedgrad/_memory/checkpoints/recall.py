"""Giving a checkpoint's nodes their values back, just before their rules run.

This serves eager records, and the bodies of loops, branches and called functions. A checkpoint in
the tape's own graph is recomputed by `_recompute`, once the rules have run.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._memory.checkpoints import forgetting
from mixedgrad._record import recorder
from mixedgrad._record.evaluator import is_data, is_repeatable, uncopied
from mixedgrad._rules.declared import held_back
from mixedgrad._rules.node import Node, Step
from mixedgrad._rules.registry import Saves, entry_for
from mixedgrad._rules.scaled import Scaled
from mixedgrad._rules.walker import Adjoint, Walker
from mixedgrad._tf import graphs, op_defs
from mixedgrad._tf.runtime import key_of

_EXACT = {tf.int32, tf.int64, tf.bool}


class Recall:
    """Holds the values of the checkpoints that one walk is in."""

    def __init__(self, walker: Walker) -> None:
        self._walker = walker
        self._values: dict[Any, dict[int, tf.Tensor]] = {}

    def restored(self, step: Step, cotangents: Sequence[Adjoint] = ()) -> Step:
        node, checkpoint = step.node, step.node.checkpoint
        if self._values:
            entered = (checkpoint, *getattr(checkpoint, "around", ()))
            self._values = {each: self._values[each] for each in entered if each in self._values}
        if checkpoint is None:
            return step
        if isinstance(checkpoint, forgetting.Checkpoint):
            inputs = list(map(self._eager, node.input_keys, node.inputs))
            outputs = list(map(self._eager, node.output_keys, node.outputs))
        else:
            inputs, outputs = self._in_body(node, cotangents)
        node = dataclasses.replace(node, inputs=inputs, outputs=outputs, checkpoint=None)
        return Step(node, step.needs)

    def _eager(self, key: int, value: Any) -> Any:
        if not isinstance(value, forgetting.Forgotten):
            return value
        if value.checkpoint not in self._values:
            with recorder.unrecorded():
                self._values[value.checkpoint] = forgetting.remade(value.checkpoint, self._eager)
        tensor = self._values[value.checkpoint][key]
        recorder.on_remade(key, tensor)
        return tensor

    def _in_body(self, node: Node, cotangents: Sequence[Adjoint]) -> tuple[Any, Any]:
        if node.type in graphs.CONTAINERS:
            return node.inputs, node.outputs
        wanted = [x.op for x in (*node.inputs, *node.outputs)]
        if entry_for(node.type).saves is Saves.SHAPES:
            wanted = list(filter(_makes_a_shape, wanted))
        copies = self._values.setdefault(node.checkpoint, {})
        ops = uncopied(wanted, node.checkpoint, copies)
        given = (each.values if isinstance(each, Scaled) else each for each in cotangents)
        gate = [each for each in given if isinstance(each, tf.Tensor) and is_data(each)][:1]
        read = {key_of(x): x for op in ops for x in op.inputs}
        kept = {key: x for key, x in read.items() if x.op not in node.checkpoint and is_data(x)}
        if gate and kept and graphs.under_xla():
            kept = dict(
                zip(kept, held_back([*kept.values(), *gate], [], self._walker), strict=False)
            )
        with tf.control_dependencies([] if graphs.under_xla() else gate):
            for op in ops:
                inputs = [copies.get(key_of(x), kept.get(key_of(x), x)) for x in op.inputs]
                for old, new in zip(op.outputs, graphs.copy_op(op, inputs), strict=True):
                    new.set_shape(old.shape)
                    copies[key_of(old)] = new
        inputs, outputs = (
            [copies.get(key_of(x), x) for x in each] for each in (node.inputs, node.outputs)
        )
        return inputs, outputs


def all_restored(steps: Sequence[Step], walker: Walker) -> list[Step]:
    """For a pass that goes forward, or many times."""
    recall = Recall(walker)
    return [recall.restored(step) for step in reversed(steps)][::-1]


def with_checkpoints(graph: tf.Graph, nodes: Sequence[Node]) -> list[Node]:
    """A body's nodes, each with the ops to recompute of the innermost checkpoint around it."""
    made = graph.get_operations() if graphs.checkpoints(graph) else []
    groups = [made[span.start : span.stop] for span in graphs.checkpoints(graph)]
    groups += [_inside(node) for node in nodes if _is_stock_checkpoint(node)]
    around: dict[tf.Operation, frozenset[tf.Operation]] = {}
    if graphs.is_vectorized(graph) and graphs.under_xla():  # Batching rules compute their axes.
        every = graph.get_operations()
        around = dict.fromkeys(every, frozenset(filter(_makes_a_shape, every)))
    for ops in reversed(groups):
        again = frozenset(filter(_runs_again, ops))
        around.update(dict.fromkeys(ops, again))
    return [
        dataclasses.replace(node, checkpoint=around[node.outputs[0].op])
        if around and node.outputs and node.outputs[0].op in around
        else node
        for node in nodes
    ]


def _makes_a_shape(op: tf.Operation) -> bool:
    """XLA needs shapes and axes as constants, and one that a loop has saved is none."""
    given, made = ({x.dtype for x in each} for each in (op.inputs, op.outputs))
    is_arithmetic = given <= _EXACT or entry_for(op.type).shape_only
    return (
        bool(given and made and made <= _EXACT and is_arithmetic)
        and given.isdisjoint((tf.variant, tf.resource))
        and not (op.type in graphs.CONTAINERS or op_defs.is_stateful(op.type))
        and graphs.under_xla()
    )


def _runs_again(op: tf.Operation) -> bool:
    return _makes_a_shape(op) or (bool(op.inputs) and is_repeatable(op.type, op.outputs))


def _is_stock_checkpoint(node: Node) -> bool:
    """TensorFlow ends one in an op that takes its results, and then its arguments."""
    return (
        node.type == "IdentityN" and node.op is not None and len(node.inputs) < len(node.op.inputs)
    )


def _inside(end: Node) -> list[tf.Operation]:
    assert end.op is not None
    seen = {x.op for x in list(end.op.inputs)[len(end.inputs) :]}
    found, pending = [], [x.op for x in end.inputs]
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            found.append(op)
            pending.extend(x.op for x in op.inputs)
    return found
