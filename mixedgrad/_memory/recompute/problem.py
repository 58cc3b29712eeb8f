"""A forward pass as numbers: what each tensor takes to keep, and each op to run again.

Time is counted in bytes: an op costs what it reads and writes, or its arithmetic at an
accelerator's ratio of the two. An op's position in the forward pass also dates the backward
pass, which runs from the last position to the first.
"""

import dataclasses
from collections.abc import Container, Sequence

import tensorflow as tf

from mixedgrad._memory.recompute.backward import Stage, is_given
from mixedgrad._memory.recompute.sizes import Sizes, guessed
from mixedgrad._record.graph_nodes import plain_node
from mixedgrad._rules.op import Op
from mixedgrad._rules.registry import Rerun, entry_for
from mixedgrad._rules.walker import Walker
from mixedgrad._tf import graphs
from mixedgrad._tf.runtime import key_of

_TERMS_PER_BYTE = 150  # Multiplications with their additions, in half precision on an H100.
_LOOP_PASSES = 8  # A loop's small kernels take longer than their bytes would.


@dataclasses.dataclass(frozen=True)
class Problem:
    """Ops are numbered by position, and tensors in the order in which they were made."""

    inputs: list[list[int]]  # By op, as are the next two.
    outputs: list[list[int]]
    cost: list[float | None]  # `None` if it can't run again.
    maker: list[int]  # By tensor, as are the rest.
    size: list[float]
    is_fleeting: list[bool]  # Whether a recomputed one has no buffer of its own.
    first_read: list[int]  # When the backward pass reads it, or -1 if it doesn't.
    last_read: list[int]


def _stored_for_kernels(ops: Sequence[tf.Operation]) -> set[int]:
    """The tensors that XLA has to write out, because an op that it doesn't fuse reads them."""
    stored: set[int] = set()
    for op in reversed(ops):
        entry = entry_for(op.type)
        if entry.rerun is Rerun.VIEW:
            pairs = zip(op.inputs, op.outputs, strict=False)
            stored.update(key_of(x) for x, y in pairs if key_of(y) in stored)
        elif entry.rerun is Rerun.KERNEL and not entry.shape_only:
            stored.update(map(key_of, op.inputs))
    return stored


def _cost(op: tf.Operation, sizes: Sizes, stored: Container[int] | None, walker: Walker) -> float:
    entry = entry_for(op.type)
    if entry.rerun is Rerun.VIEW:
        return 0
    read, written = (sum(map(sizes.bytes, each)) for each in (op.inputs, op.outputs))
    if entry.rerun is Rerun.FUSED and stored is not None:
        if max(map(sizes.elements, op.inputs)) > 4 * sum(map(sizes.elements, op.outputs)):
            return read / 2  # A reduction, which often shares its pass with another.
        return 2 * written * any(key_of(y) in stored for y in op.outputs)
    if entry.terms is None:
        return (read + written) * (_LOOP_PASSES if op.type in graphs.CONTAINERS else 1)
    terms = guessed(entry.terms(Op(plain_node(op), (), walker)))
    return max(read + written, sizes.elements(op.outputs[0]) * terms / _TERMS_PER_BYTE)


def problem_of(
    forward: Sequence[tf.Operation],
    stages: Sequence[Stage],
    eligible: Container[tf.Operation],
    walker: Walker,
) -> Problem:
    sizes, problem = Sizes(), Problem([], [], [], [], [], [], [], [])
    everything = [*forward, *(op for stage in stages for op in stage.ops)]
    stored = _stored_for_kernels(everything) if graphs.under_xla() else None
    numbers: dict[int, int] = {}
    for position, op in enumerate(forward):
        sizes.follow(op)
        cost = _cost(op, sizes, stored, walker) if op in eligible else None
        problem.cost.append(cost)
        problem.inputs.append([numbers[key] for key in map(key_of, op.inputs) if key in numbers])
        problem.outputs.append([])
        for output in () if not op.outputs or is_given(op.outputs[0]) else op.outputs:
            numbers[key_of(output)] = len(problem.size)
            problem.outputs[-1].append(len(problem.size))
            problem.maker.append(position)
            problem.size.append(sizes.bytes(output))
            problem.is_fleeting.append(cost == 0)
            problem.first_read.append(-1)
            problem.last_read.append(-1)
    positions, now = {op: position for position, op in enumerate(forward)}, len(forward) - 1
    for stage in stages:
        now = min(now, positions.get(stage.origin, now))
        for _, _, tensor in stage.reads():
            if (number := numbers.get(key_of(tensor))) is not None:
                problem.first_read[number] = max(problem.first_read[number], now)
                problem.last_read[number] = now
    return problem
