"""Comparisons of a maximum with the values that it was taken from, as its gradient makes them.

A value that is computed twice may be rounded differently, and then nothing would equal the maximum.
So both sides have to come from one computation.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mixedgrad._passes.form import Instruction, Value
from mixedgrad._rules import Rerun
from mixedgrad._upstream import upstream

_COMPARING = ("Equal", "Greater", "Less", "MaxPool3DGrad", "MaxPoolGrad", "NotEqual")
_COPYING = ("BroadcastTo", "Cast", "GatherV2", "Pad", "Slice", "StridedSlice", "Tile", "Transpose")


class Tie(NamedTuple):
    """`selected` leads from the comparison up to the maximum, and `among` from there upward."""

    comparison: Instruction
    selected: list[Value]
    among: list[Value]


def _copied_from(value: Value) -> list[Value]:
    op = value.maker
    is_copy = op.entry.rerun is Rerun.VIEW or op.type in (*_COPYING, "XlaOptimizationBarrier")
    return [op.inputs[value.index]] if is_copy else []


def _line(value: Value) -> list[Value]:
    """The value and those that it is a copy of. The last one is the original."""
    return list(upstream([value], _copied_from))[::-1]


def ties_in(ops: Iterable[Instruction]) -> Iterator[Tie]:
    for op in (each for each in ops if each.type.startswith(_COMPARING)):
        lines = list(map(_line, op.inputs))
        for line in lines:
            selector = line[-1].maker
            if selector.entry.selects or selector.type == "TopKV2":
                among = _line(selector.inputs[0])
                if any(other[-1] is among[-1] for other in lines):
                    yield Tie(op, line, among)
