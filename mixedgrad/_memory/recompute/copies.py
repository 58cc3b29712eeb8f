"""Making a traced backward pass read copies of the forward pass's results."""

import collections
from collections.abc import Callable, Container, Iterable, Sequence

from mixedgrad._memory.recompute.gates import Gates
from mixedgrad._passes.form import Instruction, Stage, Value
from mixedgrad._passes.program import Program
from mixedgrad._upstream import upstream


def read_copies(
    program: Program, stages: Sequence[Stage], ops_for: Callable[[Stage], Container[Instruction]]
) -> None:
    """Each stage reads copies of `ops_for(stage)`. An op is copied once, when first needed."""
    copies: dict[Value, Value] = {}
    gates = Gates(program, stages)
    again: Container[Instruction] = ()

    def uncopied(values: Iterable[Value]) -> list[Instruction]:
        return [x.maker for x in values if x.maker in again and x not in copies]

    for stage in stages:
        if ops_for(stage) is not again:
            gates.start_afresh()
            again = ops_for(stage)
        gates.enter(stage)
        reads = [read for read in stage.reads() if read[2].maker in again]
        ops = upstream(uncopied(x for _, _, x in reads), lambda op: uncopied(op.inputs))
        held = gates.barrier(ops, copies) if ops and program.under_xla else {}
        after = gates.dependencies() if ops and not program.under_xla else []
        made = program.copy(ops, collections.ChainMap(copies, held), after)
        for old, new in zip(ops, made, strict=True):
            copies.update(zip(old.outputs, new.outputs, strict=True))
        for op, index, value in reads:
            program.redirect(op, index, copies[value])
        if reads and stage.origin not in again:
            made += _select_again(program, stage, copies)
        stage.ops[:0] = made


def _select_again(program: Program, stage: Stage, copies: dict[Value, Value]) -> list[Instruction]:
    """A kept maximum may equal none of the recomputed values, which a compiler rounds otherwise."""
    origin = stage.origin
    if origin is None or not origin.entry.selects or copies.keys().isdisjoint(origin.inputs):
        return []
    (own,) = program.copy([origin], copies, ())
    for op, index, value in list(stage.reads()):
        if value.maker is origin:
            program.redirect(op, index, own.outputs[value.index])
    return [own]
