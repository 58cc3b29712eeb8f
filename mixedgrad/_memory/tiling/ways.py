"""The ways in which each op of a program can be sliced."""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mixedgrad._memory.tiling.ties import ties_in
from mixedgrad._passes.form import Instruction, Tile, TileLoop, Value
from mixedgrad._passes.program import Program
from mixedgrad._passes.sizes import Sizes
from mixedgrad._rules.example_axis import Place
from mixedgrad._upstream import upstream

_BROADCAST = 16  # A value this many times as large as all that it is made from is a broadcast.


def length_of(tile: Tile) -> int:
    pairs = zip((tile.op.outputs[0], *tile.op.inputs), (tile.place, *tile.inputs), strict=True)
    value, place = next(pair for pair in pairs if pair[1] is not None)
    return value.dims[place.axis] // (place.run * place.cycles)  # type: ignore[index, operator, union-attr]


def draws_in(tile: Tile) -> int:
    """A slice of a random draw takes one call of the generator for each earlier index."""
    dims: Any = tile.op.outputs[0].dims
    if tile.place is None or not tile.op.type.startswith("Stateless"):
        return 0
    return math.prod(dims[: tile.place.axis]) * tile.place.cycles


def _places_in(value: Value, lengths: Collection[int]) -> Iterator[Place]:
    """Each axis, and each part of one that a reshape has merged from two."""
    for axis, dim in enumerate(value.dims if value.dims and all(value.dims) else ()):
        parts = [dim // n for n in lengths if dim and n < dim and dim % n == 0]
        yield from [Place(axis)] if dim != 1 else []
        yield from (p for k in parts for p in (Place(axis, cycles=k), Place(axis, run=k)))


class Ways:
    """For the `live` ops of one program, which are in order.

    Attributes:
        readers: Of each value that is read.
        sliceable: The values that can be made slice by slice, and that aren't the step's results.
    """

    def __init__(
        self, program: Program, live: Sequence[Instruction], sizes: Sizes, results: Iterable[Value]
    ) -> None:
        self.program, self.live, self.sizes = program, live, sizes
        self._ends = {value.maker for value in results}
        self.making = functools.cache(self._making)
        self.readers: dict[Value, list[Instruction]] = {}
        for op in live:
            for x in op.inputs:
                self.readers.setdefault(x, []).append(op)
        kept = {x for op in self._ends for x in op.inputs}
        values = (y for op in live for y in op.outputs if y in self.readers and y not in kept)
        self.sliceable = {y: None for y in values if any(self.keeping(y.maker, ()))}
        self._sources: dict[Value, float] = {}  # The largest that each one is cheaply made from.
        self.ties = list(ties_in(live))
        compared = {tie.among[-1] for tie in self.ties}
        for y in (y for y in self.sliceable if y.maker.terms is None and y not in compared):
            read = (self._sources.get(x, sizes.elements(x)) for x in y.maker.inputs)
            self._sources[y] = max(read, default=0)

    def _making(self, op: Instruction, place: Place) -> Tile | None:
        """The tile that makes this slice of the op's results."""
        is_own = op.device == self.program.device and op not in self._ends
        inputs = is_own and self.program.places_for(op, place)
        return Tile(op, place, inputs) if inputs else None

    def keeping(self, op: Instruction, lengths: Collection[int]) -> Iterator[Tile]:
        """Along an axis of its result, or a part of one that has one of these lengths."""
        places = _places_in(op.outputs[0], lengths) if op.outputs else ()
        return filter(None, (self.making(op, place) for place in places))

    def reducing(self, op: Instruction, index: int, lengths: Collection[int]) -> Iterator[Tile]:
        """Along an axis of input number `index` that it reduces."""
        is_own = op.device == self.program.device
        for place in _places_in(op.inputs[index], lengths) if is_own else ():
            if inputs := self.program.reduced_places(op, index, place):
                yield Tile(op, None, inputs)

    def following(
        self, op: Instruction, places: Mapping[int, Place], lengths: Collection[int]
    ) -> Tile | None:
        """The tile that reads these slices of its inputs, which are given by their numbers."""
        tiles = itertools.chain(self.keeping(op, lengths), self.reducing(op, min(places), lengths))
        return next((t for t in tiles if all(t.inputs[i] == p for i, p in places.items())), None)

    def with_broadcasts(self, loop: TileLoop) -> TileLoop:
        """The same loop, which makes its own slices of values such as a causal mask."""
        made = {(y, tile.place): tile for tile in loop.body if tile.place for y in tile.op.outputs}

        def earlier(tile: Tile) -> Iterator[Tile]:
            for value, place in tile.reads():
                source = self._sources.get(value, math.inf)
                if place and (value, place) in made:
                    yield made[value, place]
                elif place and self.sizes.elements(value) >= _BROADCAST * source:
                    yield from filter(None, [self.making(value.maker, place)])

        return TileLoop(loop.length, upstream(reversed(loop.body), earlier), loop.results)
