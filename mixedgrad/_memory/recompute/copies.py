"""Making a traced backward pass read copies of the forward pass's results."""

from collections.abc import Callable, Collection, Container, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._memory.recompute.backward import Stage
from mixedgrad._memory.recompute.gates import Gates
from mixedgrad._record.evaluator import upstream
from mixedgrad._rules.registry import entry_for
from mixedgrad._rules.walker import Walker
from mixedgrad._tf import graphs, rewiring
from mixedgrad._tf.runtime import key_of


def recompute(
    stages: Sequence[Stage], ops_for: Callable[[Stage], Container[tf.Operation]], walker: Walker
) -> None:
    """Each stage reads copies of `ops_for(stage)`. An op is copied once, when first needed."""
    copies: dict[int, tf.Tensor] = {}
    gates, previous = Gates(stages, walker), None
    for stage in stages:
        if (again := ops_for(stage)) is not previous:
            gates.start_afresh()
            previous = again
        gates.enter(stage)
        reads = [read for read in stage.reads() if read[2].op in again]
        if not reads:
            continue

        def missing(values: Any, again: Any = again) -> list[tf.Operation]:
            return [x.op for x in values if x.op in again and key_of(x) not in copies]

        ops = upstream(missing(x for _, _, x in reads), lambda op: missing(op.inputs))
        made = _copy(ops, copies, gates)
        for op, index, tensor in reads:
            rewiring.redirect(op, index, copies[key_of(tensor)])
        stage.ops[:0] = [*made, *_match_selection(stage, again, copies)]


def _copy(
    ops: Collection[tf.Operation], copies: dict[int, tf.Tensor], gates: Gates
) -> list[tf.Operation]:
    held = gates.barrier(ops, copies) if ops and graphs.under_xla() else {}
    after = gates.dependencies() if ops and not graphs.under_xla() else []
    made = []
    for op in ops:
        inputs = [copies.get(key_of(x), held.get(key_of(x), x)) for x in op.inputs]
        made.append(rewiring.clone(op, inputs, after))
        copies.update(zip(map(key_of, op.outputs), made[-1].outputs, strict=True))
    return made


def _match_selection(
    stage: Stage, again: Container[tf.Operation], copies: dict[int, tf.Tensor]
) -> list[tf.Operation]:
    """A kept maximum may equal none of the recomputed values, which a compiler rounds otherwise."""
    origin = stage.origin
    if origin is None or origin in again or not entry_for(origin.type).selects:
        return []
    if not any(key_of(x) in copies for x in origin.inputs):
        return []
    own = rewiring.clone(origin, [copies.get(key_of(x), x) for x in origin.inputs])
    for op, index, tensor in list(stage.reads()):
        if tensor.op is origin:
            rewiring.redirect(op, index, own.outputs[tensor.value_index])
    return [own]
