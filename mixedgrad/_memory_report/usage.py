"""What a planned step holds at its peak, with the layer that each tensor belongs to."""

import collections
import dataclasses
from typing import Any, NamedTuple

from mixedgrad._memory.planner import StepPlan
from mixedgrad._memory.traced_step import TracedStep
from mixedgrad._passes.form import Instruction, Value
from mixedgrad._stabilize.findings import path_of

_NO_LAYER = "(loss, metrics and update)"


class HeldTensor(NamedTuple):
    """For a tensor that is made in tiles, `bytes` are those of one tile."""

    bytes: int
    shape: tuple[int | None, ...]
    dtype: str
    op: str
    layer: str
    is_tiled: bool


@dataclasses.dataclass(frozen=True)
class Usage:
    """One step's memory, in bytes.

    Attributes:
        peak: The most that the step holds at once, beside weights, optimizer state and the batch.
        tensors: Those that it holds then, the largest first.
        over_time: What it holds during each op.
    """

    peak: int
    tensors: list[HeldTensor]
    over_time: list[float]

    @property
    def layers(self) -> dict[str, int]:
        """Each layer's part of the peak, from both passes, the largest first."""
        totals = collections.Counter[str]()
        for each in self.tensors:
            totals[each.layer] += each.bytes
        return dict(totals.most_common())


def usage_of(plan: StepPlan) -> Usage:
    """Once every pass has run."""
    step = TracedStep(plan.step.program, plan.step.results)
    peak = step.peak(step.plain.ops)
    loops = [op for op in step.plain.ops if op.loop is not None]
    whole = {y: x for op in loops for y, x in zip(op.outputs, op.loop.results, strict=True)}  # type: ignore[union-attr]

    def held(value: Value, size: float) -> HeldTensor:
        op: Instruction = whole.get(value, value).maker
        layer: Any = op.layer
        name = _NO_LAYER if layer is None else path_of(layer)
        is_tiled = size < step.sizes.bytes(value)
        return HeldTensor(
            round(size), tuple(value.dims or ()), value.dtype.name, op.type, name, is_tiled
        )

    tensors = sorted(map(held, peak.values, peak.values.values()), key=lambda each: -each.bytes)
    return Usage(round(peak.bytes), tensors, peak.over_time)
