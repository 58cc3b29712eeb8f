"""A traced step as the planner reads it: the ops that it needs, their sizes and their peak."""

from collections.abc import Iterable, Sequence
from typing import Any

from mixedgrad._memory.peaks import Peak, peak_of
from mixedgrad._memory.recompute.problem import cost_of, stored_for_kernels
from mixedgrad._memory.tiling.layout import Layout
from mixedgrad._passes.form import Instruction, TileLoop, Value
from mixedgrad._passes.program import Program
from mixedgrad._passes.sizes import Sizes

_SLIGHT = 32  # Bytes.


class TracedStep:
    """The program as it stands now. `plain` is its layout with no more loops."""

    def __init__(self, program: Program, results: Sequence[Value]) -> None:
        self.program, self.results = program, results
        self._seen = len(program.instructions), len(program.replaced)
        self._ordered, self.sizes = program.in_order(), Sizes()
        for op in self._ordered:
            self.sizes.follow(op)
        self._slight = set(filter(self._is_slight, self._ordered))
        self._ends = [value.maker for value in results]
        self._ends += [op for op in self._ordered if op.has_effects or not op.outputs]
        self.plain = self.with_loops([])

    def again(self) -> "TracedStep":
        """For the program as it stands now."""
        is_same = self._seen == (len(self.program.instructions), len(self.program.replaced))
        return self if is_same else TracedStep(self.program, self.results)

    def _is_slight(self, op: Instruction) -> bool:
        is_given = bool(op.outputs) and op.outputs[0].is_given
        sizes = map(self.sizes.bytes, (*op.inputs, *op.outputs))
        return is_given or (not op.has_body and max(sizes, default=0) <= _SLIGHT)

    def with_loops(self, loops: Iterable[TileLoop]) -> Layout:
        return Layout(self._ordered, self._ends, loops)

    def weighty(self, ops: Sequence[Instruction]) -> list[Instruction]:
        """Without constants and the arithmetic on scalars and shapes, which are most of a step."""
        own = (op for op in ops if op.loop or op.device == self.program.device)
        return [op for op in own if op not in self._slight]

    def peak(self, ops: Sequence[Instruction], **options: Any) -> Peak:
        results = {x for value in self.results for x in value.maker.inputs}
        under_xla = self.program.under_xla
        return peak_of(self.weighty(ops), self.sizes, under_xla=under_xla, free=results, **options)

    def time(self, ops: Sequence[Instruction]) -> float:
        """Counted in bytes moved."""
        ops = self.weighty(ops)
        stored = stored_for_kernels(ops) if self.program.under_xla else None
        return sum(cost_of(op, self.sizes, stored) for op in ops)
