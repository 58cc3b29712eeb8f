"""Finding the loops that spare a step its large values.

A value that never exists whole is *hidden*. An op that reads one and gives a value which isn't
hidden is a *sink*. Each sink runs in a loop, with all the ops that make its hidden inputs. Sinks
share a loop where they can, as a vocabulary head's forward and backward ops do. Where one needs the
other's whole result, as in attention, the second loop makes the hidden values again.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Container, Iterator, Sequence

from mixedgrad._memory.tiling.ties import Tie
from mixedgrad._memory.tiling.ways import Ways, draws_in, length_of
from mixedgrad._passes.form import Instruction, Tile, TileLoop, Value
from mixedgrad._upstream import upstream

_MOST_TILES = 400  # For one sink. More would mean that it repeats whole layers.
_LONG = 32  # An axis of this length gives enough tiles.
_LONG_DRAW = 2**22  # Numbers, over all of a loop's turns.
_AT_ONCE = 3  # About how many of its largest slices a turn holds.
_RECENT = 3  # How many earlier loops a sink tries to join.
_MOST_SHARING = 8  # And of how many it thinks for one tile, which every layer may have.


class _BlockedError(Exception):
    def __init__(self, value: Value, tie: Tie | None = None) -> None:
        """`value` can't be made slice by slice, though a `tie` may be all that asks for it."""
        self.value, self.tie = value, tie


class Grouping:
    """Hides the values of `least_elements` and more, where that can be done."""

    def __init__(
        self, ways: Ways, least_elements: float, tile_bytes: float, copies: Container[Value] = ()
    ) -> None:
        """`copies` are of weights, and so large that any axis is better than keeping one."""
        self._copies = copies
        self._ways, self._sizes, self._tile_bytes = ways, ways.sizes, tile_bytes
        self._hidden: set[Value] = set()
        self._hide(least_elements)
        self._ties: dict[tuple[Instruction, Value], Tie] = {}  # By each read on the way up.
        for tie in ways.ties:
            readers = (tie.comparison, *(value.maker for value in tie.selected))
            self._ties.update((read, tie) for read in zip(readers, tie.selected, strict=False))
        self._lengths = sorted({n or 1 for value in self._hidden for n in value.dims or ()} - {1})
        waiting = list(filter(self.is_sink, ways.live))
        while waiting:
            op = waiting.pop()
            shown = self._in_the_way(op) if self.is_sink(op) else []
            shown += [y for x in shown for y in x.from_float8()]
            self._hidden.difference_update(shown)
            waiting += [op, *(value.maker for value in shown)] if shown else []

    def loops(self) -> list[TileLoop]:
        return list(map(self._ways.with_broadcasts, _Merging(self).of(self._ways.live)))

    def _hide(self, least_elements: float) -> None:
        size, elements = self._sizes.bytes, self._sizes.elements
        self._hidden.update(y for y in self._ways.sliceable if y in self._copies)
        for y in (y for y in self._ways.sliceable if elements(y) >= least_elements):
            # A cast of a weight is no worse to keep than its source.
            large = (x for x in y.maker.inputs if elements(x) >= least_elements)
            grows = y.maker.terms is not None or not self._hidden.isdisjoint(y.maker.inputs)
            if grows or size(y) > max(map(size, large), default=0):
                self._hidden.add(y)

    def is_sink(self, op: Instruction) -> bool:
        touches = not self._hidden.isdisjoint((*op.inputs, *op.outputs))
        return touches and (not op.outputs or op.has_effects or bool(self.results_of(op)))

    def results_of(self, op: Instruction) -> list[Value]:
        shown = [y for y in op.outputs if y not in self._hidden]
        return [y for y in shown if y in self._ways.readers] or shown * (
            len(shown) == len(op.outputs)
        )

    def ways(self, op: Instruction) -> list[Tile]:
        """To slice a sink, the best first: a long axis that it keeps, and then by length."""
        tiles = list(self._ways.keeping(op, self._lengths))
        for index in (index for index, x in enumerate(op.inputs) if x in self._hidden):
            tiles += [t for t in self._ways.reducing(op, index, self._lengths) if t not in tiles]
        return sorted(tiles, key=lambda t: (t.place is None or length_of(t) < _LONG, -length_of(t)))

    def drawbacks(self, sink: Tile, cone: Collection[Tile]) -> tuple[bool, bool]:
        """Whether its thinnest tile is too large, and whether it draws in many short stretches."""
        made = {tile: tile.op.outputs[0] for tile in cone}
        thinnest = max(map(self._sizes.bytes, made.values())) / length_of(sink)
        draws = ((draws_in(tile), self._sizes.elements(y)) for tile, y in made.items())
        is_slow = any(calls > 1 and numbers / calls < _LONG_DRAW for calls, numbers in draws)
        return _AT_ONCE * thinnest > self._tile_bytes, is_slow

    def cone(
        self,
        tile: Tile,
        known: Collection[Tile] = (),
        inside: Callable[[Value], bool] | None = None,
    ) -> dict[Tile, None]:
        """The tiles that make its hidden inputs, and those that must be `inside` the loop."""
        count = itertools.count()

        def earlier(tile: Tile) -> Iterator[Tile]:
            for value, place in tile.reads():
                tie = self._ties.get((tile.op, value))
                tie = tie if tie and tie.among[-1] in self._hidden else None
                if tie or value in self._hidden or (inside is not None and inside(value)):
                    made = place and self._ways.making(value.maker, place)
                    if not made or next(count) > _MOST_TILES:
                        raise _BlockedError(value, tie)
                    if made not in known:
                        yield made

        return upstream([tile], earlier)

    def _in_the_way(self, op: Instruction) -> list[Value]:
        """The values that have to exist whole for a sink to run. None, if it can be sliced."""
        own = [each for each in (*op.inputs, *op.outputs) if each in self._hidden]
        untying: list[Value] = []
        copies: list[Value] = []
        for tile in self.ways(op):
            try:
                self.cone(tile)
                return []
            except _BlockedError as error:
                if error.tie is not None:
                    decisions = [y for y in error.tie.comparison.outputs if y in self._hidden]
                    untying = untying or decisions or error.tie.among[-1:]
                elif error.value in self._copies:
                    copies = copies or [error.value]
                elif self._is_slight(error.value, max(own, key=self._sizes.bytes)):
                    return [error.value]  # A mask is worth keeping, for the sake of a good axis.
        return copies or untying or own

    def _is_slight(self, value: Value, beside: Value) -> bool:
        sizes = self._sizes
        is_shared = value.dtype.is_bool or sizes.elements(value) < sizes.elements(beside)
        return is_shared and 2 * sizes.bytes(value) <= sizes.bytes(beside)


class _Merging:
    """Gives each sink to a loop. A set of sinks is a number, with a bit for each."""

    def __init__(self, grouping: Grouping) -> None:
        self._grouping = grouping
        self._behind: dict[Instruction, int] = {}  # The sinks that each op depends on, or is.
        self._own: dict[TileLoop, int] = {}
        self._needs: dict[TileLoop, int] = {}
        self._loop_of: dict[Instruction, TileLoop] = {}
        self._loops_with: dict[Tile, list[TileLoop]] = collections.defaultdict(list)

    def of(self, live: Sequence[Instruction]) -> list[TileLoop]:
        for op in live:
            behind = functools.reduce(int.__or__, map(self._behind.__getitem__, op.earlier), 0)
            bit = 1 << len(self._loop_of) if self._grouping.is_sink(op) else 0
            self._behind[op] = behind | bit
            if bit:
                loop = self._loop_of[op] = self._placed(op)
                self._own[loop] = self._own.get(loop, 0) | bit
                self._needs[loop] = self._needs.get(loop, 0) | behind
        return list(self._own)

    def _after(self, loop: TileLoop) -> int:
        """Its sinks, and those of each loop that has to wait for it."""
        found, before = self._own[loop], 0
        while found != before:
            before = found
            for other, needs in self._needs.items():
                found |= self._own[other] if needs & found else 0
        return found

    def _joined(self, loop: TileLoop, tile: Tile) -> dict[Tile, None]:
        after = self._after(loop)

        def inside(value: Value) -> bool:
            op = value.maker
            if not self._behind[op] & after:
                return False
            # Another loop's work isn't repeated, nor a product of small tensors.
            if self._loop_of.get(op, loop) is not loop or (op.terms and op not in self._loop_of):
                raise _BlockedError(value)
            return True

        return self._grouping.cone(tile, loop.body, inside)

    def _placed(self, op: Instruction) -> TileLoop:
        cones = {}
        for tile in self._grouping.ways(op):
            try:
                cones[tile] = self._grouping.cone(tile)
            except _BlockedError:
                continue
        shared = collections.Counter(
            (loop, tile)
            for tile, cone in cones.items()
            for each in cone
            for loop in self._loops_with[each][-_MOST_SHARING:]
        )
        # Most shared first: a mask may be all that two layers have in common. Then the latest.
        sharing = sorted(shared, key=lambda pair: (-shared[pair], -self._own[pair[0]].bit_length()))
        for loop, tile in sharing[:_RECENT]:
            try:
                added = self._joined(loop, tile)
                break
            except _BlockedError:
                continue
        else:
            tile = (
                sharing[0][1]
                if sharing
                else min(cones, key=lambda t: self._grouping.drawbacks(t, cones[t]))
            )
            loop, added = TileLoop(length_of(tile), {}, {}), cones[tile]
        for each in added.keys() - loop.body.keys():
            self._loops_with[each].append(loop)
        loop.body.update(added)
        loop.results.update(dict.fromkeys(self._grouping.results_of(op), tile))
        return loop
