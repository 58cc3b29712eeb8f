"""The cost and the peak memory of a choice of ops to recompute, and lowering that peak."""

import dataclasses
from collections.abc import Callable

import numpy as np

from mixedgrad._memory.recompute.problem import Problem


@dataclasses.dataclass(frozen=True)
class RerunPlan:
    """Arrays are by position. `peak` counts kept tensors and recomputed ones that are waiting."""

    again: np.ndarray
    cost: float
    peak: float
    kept: np.ndarray  # The bytes made there that are kept.
    remade: np.ndarray  # The bytes made there that are recomputed, and wait to be read.
    # Each recomputed tensor's op, the last position that needs it, and its bytes.
    spans: np.ndarray


def plan_of(problem: Problem, allowed: np.ndarray) -> RerunPlan:
    """Simulates the backward pass. Of the `allowed` ops, it repeats those that it needs."""
    count = len(problem.cost)
    first, last, reach = (
        list(each) for each in (problem.first_read, problem.last_read, problem.first_read)
    )
    waits = [when >= 0 for when in first]
    again, cost = np.zeros(count, bool), 0.0
    for op in np.flatnonzero(allowed)[::-1].tolist():
        needed = [tensor for tensor in problem.outputs[op] if first[tensor] >= 0]
        if not needed:
            continue
        again[op], cost = True, cost + (problem.cost[op] or 0)
        start = end = max(first[tensor] for tensor in needed)
        # Where a result has no buffer, its inputs wait in its place.
        stands_in = problem.has_no_buffer[needed[0]]
        if stands_in:
            end = min(last[tensor] for tensor in needed)
        for tensor in problem.inputs[op]:
            last[tensor] = end if first[tensor] < 0 else min(last[tensor], end)
            first[tensor], reach[tensor] = max(first[tensor], start), max(reach[tensor], op)
            waits[tensor] |= stands_in and any(waits[each] for each in needed)
    maker, size = np.array(problem.maker, int), np.array(problem.size, float)
    born, gone = np.array(first, int), np.array(last, int)
    is_kept, is_remade = (born >= 0) & ~again[maker], (born >= 0) & again[maker]
    is_held = (
        is_remade & ~np.array(problem.has_no_buffer, bool) & (np.array(waits, bool) | (born > gone))
    )

    def summed(positions: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return np.bincount(positions[chosen], size[chosen], count + 1)

    in_memory = np.cumsum(summed(gone, is_kept | is_held) - summed(born + 1, is_held))
    spans = np.stack([maker, np.array(reach), size], 1)[is_remade]
    return RerunPlan(
        again, cost, in_memory.max(), summed(maker, is_kept), summed(maker, is_held), spans
    )


def within(
    plan_for: Callable[[np.ndarray], RerunPlan], allowed: np.ndarray, budget: float
) -> RerunPlan:
    """The plan, with long runs of recomputed ops broken up if that brings the peak down."""
    plan = plan_for(allowed)
    if plan.peak <= budget or plan.kept.sum() > budget:
        return plan
    pinned = _checkpoints(plan, budget)
    broken_up = plan_for(plan.again & ~pinned) if pinned.any() else plan
    return min(plan, broken_up, key=lambda each: each.peak)


def _checkpoints(plan: RerunPlan, budget: float) -> np.ndarray:
    """Ops whose results, if kept, split the pass into stretches that each fit beside what is kept.

    Earlier stretches can be longer: by their turn, what later ones kept has been freed.
    """
    count = len(plan.again)
    starts, ends = plan.spans[:, :2].astype(int).T
    sizes, pinned = plan.spans[:, 2], np.zeros(count, bool)
    # At each position, the bytes that would have to be kept to start afresh there.
    price = np.cumsum(
        np.bincount(starts + 1, sizes, count + 1) - np.bincount(ends + 1, sizes, count + 1)
    )
    kept, remade = np.cumsum(plan.kept), np.concatenate([[0], np.cumsum(plan.remade)])
    total, start, room = kept + remade[1:], 0, budget
    while start < count and room >= kept[-1]:
        full = int(np.searchsorted(total, room + remade[start], "right"))
        if full >= count:
            break
        gain = remade[start + 1 : max(full, start) + 1] - remade[start]
        paid = np.maximum(price[start + 1 : start + 1 + len(gain)], 0)
        if not (gain > paid).any():
            start = max(full, start) + 1
            continue
        rates = np.where(gain > paid, paid / np.maximum(gain, 1), np.inf)
        start += len(rates) - int(np.argmin(rates[::-1]))
        for index in np.flatnonzero((starts < start) & (ends >= start) & ~pinned[starts]):
            price[starts[index] + 1 : ends[index] + 1] -= sizes[index]
            pinned[starts[index]], room = True, room - sizes[index]
    return pinned
