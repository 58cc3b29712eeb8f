"""One loop over the examples of a batch: gradient accumulation, found and proved op by op.

The loop ends where examples interact, as in a batch norm that is training. What follows is outside.
"""

from collections.abc import Iterator
from typing import Any

from mixedgrad._memory.tiling.ways import Ways
from mixedgrad._passes.form import Instruction, Tile, TileLoop, Value
from mixedgrad._rules.example_axis import Place

_SMALL = 1 / 64  # Of the largest tensor. What is smaller and stems from the data alone stays whole.
_MOST_LENGTHS = 3  # Not every argument is a batch.


def loops_over(ways: Ways) -> Iterator[TileLoop]:
    """One for each length that the step's largest arguments have on their first axis."""
    given = [y for op in ways.live if op.type == "Placeholder" for y in op.outputs]
    given = [y for y in given if y.is_sized and y.dims and y.dtype != "resource"]
    first: dict[Value, Any] = {y: y.dims[0] for y in sorted(given, key=ways.sizes.elements)[::-1]}  # type: ignore[index]
    for length in list(dict.fromkeys(n for n in first.values() if n > 1))[:_MOST_LENGTHS]:
        loop = _loop(ways, {y: Place(0) for y in first if first[y] == length}, length)
        yield from [ways.with_broadcasts(loop)] if loop.results else []


def _loop(ways: Ways, examples: dict[Value, Place], length: int) -> TileLoop:
    least = _SMALL * max(map(ways.sizes.elements, ways.sliceable), default=0)
    inside: dict[Value, Tile] = {}
    after: set[Instruction] = set()  # Those that need the loop to have ended.
    for op in ways.live:
        places = {index: examples[x] for index, x in enumerate(op.inputs) if x in examples}
        if not after.isdisjoint(op.earlier):
            after.add(op)
            continue
        tile = ways.following(op, places, [length]) if places else None
        is_inside = not inside.keys().isdisjoint(op.inputs)
        if tile and tile.place:
            examples.update(dict.fromkeys(op.outputs, tile.place))
            is_inside |= ways.sizes.elements(op.outputs[0]) >= least
        elif places and not tile and not is_inside:  # Such as a lookup in a variable.
            examples.update((y, Place(0)) for y in op.outputs if y.dims and y.dims[0] == length)
        if is_inside and tile:
            inside.update(dict.fromkeys(op.outputs, tile))
        if is_inside and not (tile and tile.place):
            after.add(op)
    ops = {tile.op for tile in inside.values()}
    results = {y: t for y, t in inside.items() if not ops.issuperset(ways.readers.get(y, ()))}
    return TileLoop(length, dict.fromkeys(inside.values()), results)
