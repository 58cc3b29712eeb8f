"""Choosing what a step keeps, recomputes and tiles, for the least time within its limits.

There is a limit on the step's peak, from `memory_budget`, and one on the activations that each of
its gradients holds, from `activation_memory`. Plans are tried on paper, and only the best is made.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mixedgrad._memory.peaks import Peak, described
from mixedgrad._memory.recompute.copies import on_paper
from mixedgrad._memory.recompute.price_search import PriceSearch
from mixedgrad._memory.recompute.problem import problem_of
from mixedgrad._memory.recompute.recomputation import warn_if_above
from mixedgrad._memory.tiling import examples, masking
from mixedgrad._memory.tiling.grouping import Grouping
from mixedgrad._memory.tiling.layout import Layout
from mixedgrad._memory.tiling.ways import Ways
from mixedgrad._memory.traced_step import TracedStep
from mixedgrad._notices import warn_once
from mixedgrad._passes.form import Gradient, Instruction, Value
from mixedgrad._passes.program import Program
from mixedgrad._passes.sizes import as_text

_MARGIN = 0.85  # Of a budget, for the estimate of the peak, which may be too low.
_MOST_SIZES = 5  # Tiling goes down through this many sizes of tensor at most.
_TILE_SHARES = (1 / 2, 1 / 8, 1 / 32)  # Of a budget, for one turn of a loop.
_WORTH_IT = 0.95  # Where no plan fits, a slower one must take less than this of the memory.


class StepPlan(NamedTuple):
    """`has_room` says that the step needs no tiles, and nothing recomputed for its budget."""

    step: TracedStep  # As it was traced.
    gradients: list[Gradient]
    has_room: bool


class _Choice(NamedTuple):
    """`again` and `held` have an item for each gradient."""

    layout: Layout
    tile_bytes: float
    again: list[set[Instruction]]
    held: list[float]
    peak: Peak
    time: float
    excess: float  # The largest ratio of a figure to its limit.


class _Planner:
    def __init__(
        self, step: TracedStep, gradients: list[Gradient], budget: float, limits: Sequence[float]
    ) -> None:
        self._gradients, self._budget, self._limits = gradients, budget, limits
        self._program, self._replaced = step.program, step.program.simplify()
        self._step = step = TracedStep(step.program, step.results)
        self._ways = Ways(step.program, step.plain.ops, step.sizes, step.results)

    def _layouts(self) -> Iterator[Layout]:
        """With ever smaller tensors hidden."""
        step = self._step
        before: set[Value] = set()
        values = (y for op in step.plain.ops for y in op.outputs if y.is_sized and not y.is_given)
        sizes = sorted(set(map(step.sizes.elements, values)), reverse=True)
        for size in sizes[: 2 * _MOST_SIZES]:
            loops = Grouping(self._ways, size, self._tile_bytes(_TILE_SHARES[0])).loops()
            if (sinks := {value for loop in loops for value in loop.results}) != before:
                before = sinks
                yield step.with_loops(loops)

    def _tile_bytes(self, share: float) -> float:
        return min([share * self._budget, *self._limits])

    def _size_tiles(self, layout: Layout, tile_bytes: float) -> float:
        """Returns the most that one turn of a loop holds."""
        return layout.choose_tiles(tile_bytes, self._step.sizes, under_xla=self._program.under_xla)

    def _choices(self, layout: Layout) -> Iterator[_Choice]:
        """With ever smaller tiles, and as much recomputed as the limits ask for, or as can be."""
        gradients = [
            layout.gradient(each, self._replaced, self._ways.ties) for each in self._gradients
        ]
        backward = {op for each in gradients for stage in each.stages for op in stage.ops}
        made = {y for each in gradients for op in each.forward for y in op.outputs}
        before = math.inf
        for share in _TILE_SHARES:
            tile_bytes = self._tile_bytes(share)
            turn = self._size_tiles(layout, tile_bytes)
            if turn == before:
                continue
            before, searches = turn, [PriceSearch(problem_of(self._program, g)) for g in gradients]
            tried = functools.partial(self._choice, layout, tile_bytes, turn, gradients, searches)
            choice = tried(math.inf)
            if choice.peak.bytes > self._budget and gradients:
                # With the activations left out, what remains has its own peak.
                others = self._step.peak(layout.ops, reading_nothing=backward, kept=made)
                room = max(self._budget - others.bytes, 0)
                choice = tried(room)
                for _ in range(2):  # The two peaks seldom come at once, which leaves more room.
                    if choice.excess <= 1:
                        yield choice
                    choice = tried(room := max(room + self._budget - choice.peak.bytes, 0))
            yield choice

    def _choice(
        self,
        layout: Layout,
        tile_bytes: float,
        turn: float,
        gradients: list[Gradient],
        searches: list[PriceSearch],
        room: float,
    ) -> _Choice:
        ops, time, again, held = layout.ops, self._step.time(layout.ops), [], []
        for gradient, search, limit in zip(gradients, searches, self._limits, strict=True):
            plan = search.cheapest(min(room, limit))
            again.append(set(itertools.compress(gradient.forward, plan.again)))
            held.append(max(plan.peak, turn))
            ops, time = on_paper(ops, gradient, again[-1]), time + plan.cost
        peak = self._step.peak(ops)
        pairs = zip([peak.bytes, *held], [self._budget, *self._limits], strict=True)
        excess = max(figure / max(limit, 1) for figure, limit in pairs)
        return _Choice(layout, tile_bytes, again, held, peak, time, excess)

    def _best_of(self, layout: Layout) -> _Choice:
        choices: list[_Choice] = []
        for choice in self._choices(layout):
            is_finer = choices and choice.tile_bytes < choices[-1].tile_bytes
            if is_finer and _best(choices).excess <= 1:
                break
            choices.append(choice)
        return _best(choices)

    def choose(self) -> _Choice:
        choices = [self._best_of(self._step.plain)]
        choices += (
            self._best_of(self._step.with_loops([x])) for x in examples.loops_over(self._ways)
        )
        before = math.inf
        for layout in itertools.islice(self._layouts(), _MOST_SIZES):
            choices.append(self._best_of(layout))
            if _best(choices).excess <= 1 and choices[-1].time >= before:
                break  # More loops only add time from here.
            before = choices[-1].time if choices[-1].excess <= 1 else math.inf
        return _best(choices)

    def apply(self, choice: _Choice) -> list[Gradient]:
        layout = choice.layout
        self._size_tiles(layout, choice.tile_bytes)
        masking.crop([op.loop for op in layout.ops if op.loop], self._ways)
        made = layout.apply(self._program)
        replaced = {old: made.get(new, new) for old, new in self._replaced.items()} | made
        gradients = (layout.gradient(each, replaced, self._ways.ties) for each in self._gradients)
        again = ({layout.made.get(op, op) for op in each} for each in choice.again)
        return [dataclasses.replace(a, again=b) for a, b in zip(gradients, again, strict=True)]


def _best(choices: Sequence[_Choice]) -> _Choice:
    """The fastest that fits, or else the fastest of the smallest."""
    least = min(each.excess for each in choices)
    most = 1 if least <= 1 else least / _WORTH_IT
    return min((each for each in choices if each.excess <= most), key=lambda each: each.time)


def _warn_if_over(budget: float, peak: Peak) -> None:
    if peak.bytes > budget:
        largest = max(peak.values, key=peak.values.__getitem__, default=None)
        warn_once(
            f"A memory_budget of {as_text(budget)} can't be met in this step. It takes about "
            f"{as_text(peak.bytes)}, the least that it can. "
            + (f"The largest tensor in the way is {described(largest)}. " if largest else "")
            + "To use less memory, lower the batch size."
        )


def plan_for(
    program: Program, gradients: list[Gradient], results: list[Value], budget: float
) -> StepPlan:
    step = TracedStep(program, results)
    has_room = budget == math.inf or step.peak(step.plain.ops).bytes <= _MARGIN * budget
    limits, usual, plain = [math.inf] * len(gradients), [0.0] * len(gradients), list(gradients)
    for index, gradient in enumerate(gradients):
        if gradient.share < 1:
            search = PriceSearch(problem_of(program, gradient))
            usual[index], limits[index] = search.usual.peak, gradient.share * search.usual.peak
            plan = search.within(limits[index])
            has_room &= plan is not None
            if plan is not None and not gradient.checkpoints:  # Else they come first.
                again = set(itertools.compress(gradient.forward, plan.again))
                plain[index] = dataclasses.replace(gradient, again=again)
    if has_room:
        return StepPlan(step, plain, has_room=True)
    planner = _Planner(step, gradients, _MARGIN * budget, limits)
    choice = planner.choose()
    _warn_if_over(budget, choice.peak)
    for gradient, held, whole in zip(gradients, choice.held, usual, strict=True):
        if gradient.share < 1:
            warn_if_above(gradient.share, held, whole)
    return StepPlan(step, planner.apply(choice), has_room=False)
