"""The sizes of a program's values, where only a run can tell some of their lengths."""

import math
from collections.abc import Callable

from mixedgrad._passes.form import Instruction, Value
from mixedgrad._rules import Rerun
from mixedgrad._shapes import estimated_size

_BATCH = 32  # Keras's default batch size.
UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def as_text(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.{3 + (size / 1024**power >= 1000)}g} {UNITS[power]}"


class _Lookup(dict[Value, float]):
    """A planner asks millions of times, and a dictionary answers with no call of Python's."""

    def __init__(self, find: Callable[[Value], float]) -> None:
        self._find = find

    def __missing__(self, value: Value) -> float:
        return self.setdefault(value, self._find(value))


def _guessed_elements(value: Value) -> float:
    return estimated_size([value.dims[0] or _BATCH, *value.dims[1:]] if value.dims else ())


class Sizes:
    """Follows ops in order. What matters is how sizes compare, so one guess is carried onward."""

    def __init__(self) -> None:
        self._elements = _Lookup(_guessed_elements)
        self.elements = self._elements.__getitem__
        self.bytes = _Lookup(self._bytes).__getitem__

    def _bytes(self, value: Value) -> float:
        if value.saved is not None:
            (turns, batch, *dims), dtype = value.saved
            return estimated_size([turns, batch or _BATCH, *dims]) * dtype.size
        is_handle = value.dtype.name in ("resource", "variant")
        return 0 if is_handle else self.elements(value) * value.dtype.size

    def follow(self, op: Instruction) -> None:
        for output in op.outputs:
            if op.inputs and (output.dims is None or None in output.dims):
                self._elements[output] = self._inferred(op, output)

    def _inferred(self, op: Instruction, output: Value) -> float:
        dims = output.dims
        if op.entry.rerun is Rerun.VIEW:
            return self.elements(op.inputs[output.index])
        if dims is None:
            return max(map(self.elements, op.inputs))
        # The product of the unknown lengths, in each input that has as many.
        unknown = [
            self.elements(x) / math.prod(filter(None, x.dims))
            for x in op.inputs
            if x.dims and x.dims.count(None) == dims.count(None)
        ]
        return max(unknown) * math.prod(filter(None, dims)) if unknown else self.elements(output)
