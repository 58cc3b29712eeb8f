"""When passes run: once the whole step is traced, if there is one, and else at once.

A backward pass is always traced first, on the original tensors. So a pass sees exactly what the
rules read, a custom gradient's closure included, and no rule knows of any pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import is_data
from mixedgrad._passes.form import Gradient, Instruction, Stage
from mixedgrad._passes.program import Program
from mixedgrad._record import recorder
from mixedgrad._record.pruning import differentiable_keys
from mixedgrad._record.record import Record
from mixedgrad._record.repeating import Purpose, obstacle
from mixedgrad._rules.scaled import Scaled
from mixedgrad._rules.walker import Visit
from mixedgrad._scoped import Scoped
from mixedgrad._tf import graphs, rewiring
from mixedgrad._upstream import upstream

Pass = Callable[[Program, Gradient], None]
_step = Scoped[tuple[tf.Graph | None, list[Callable[[], None]]]]((None, []))


@contextlib.contextmanager
def whole_step() -> Iterator[None]:
    """The passes that are asked for inside wait for its end, and then see all of its ops."""
    waiting: list[Callable[[], None]] = []
    with _step.set((None if tf.executing_eagerly() else graphs.current_graph(), waiting)):
        yield
    for run in waiting:
        run()


def _tensors(adjoints: Iterable[Any]) -> list[tf.Tensor]:
    plain = [each.values if isinstance(each, Scaled) else each for each in adjoints]
    flat = filter(tf.is_symbolic_tensor, tf.nest.flatten(plain, expand_composites=True))
    return [each for each in flat if each.graph is graphs.current_graph()]


class PassRequest:
    """Passes for one call of `gradient`. It is made before the walk, which fills `visits`."""

    def __init__(self, record: Record, passes: Sequence[Pass]) -> None:
        self._graph, self._passes, self._walker = graphs.current_graph(), passes, record.walker
        self._start, self._checkpoints = record.start_in(self._graph), record.checkpoints()
        outer = [each for each in recorder.thread.records if not each.eager]
        self._watched = set().union(*(each.watched_in_graphs() for each in (record, *outer)))
        self._snapshots = [each.snapshot() for each in outer]
        self._is_recorded = recorder.anyone_is_recording()
        self.visits: list[Visit] = []

    def submit(self, adjoints: Sequence[Any]) -> None:
        stop, mark = self._graph.num_operations(), tf.constant(0).op
        run = functools.partial(self._run, _tensors(adjoints), stop, mark)
        graph, waiting = _step.value
        # An open tape is about to differentiate these ops, and has to see what they become.
        if graph is self._graph and not recorder.anyone_is_recording():
            waiting.append(run)
        else:
            run()

    def _run(self, results: Sequence[tf.Tensor], stop: int, mark: tf.Operation) -> None:
        """The backward pass ended at the position `stop`, where `mark` was made."""
        if not self.visits:
            return
        program = Program(self._walker)
        forward = rewiring.operations(self._graph, self._start, self.visits[0].start)
        gradient = Gradient(
            list(map(program.instruction_of, forward)),
            list(self._stages(program, results, stop, mark.device)),
            self._checkpoints,
            functools.partial(self._may_repeat, program, graphs.serial(mark)),
            self._walker,
        )
        for each in self._passes:
            each(program, gradient)

    def _stages(
        self, program: Program, results: Sequence[tf.Tensor], end: int, device: str
    ) -> Iterator[Stage]:
        makers = (program.value_of(each).maker for each in results)
        needed = upstream(makers, lambda op: (x.maker for x in op.inputs))
        # Where replicas wait for each other, their rules' ops are interleaved.
        devices = {device, *(visit.node.outputs[0].device for visit in self.visits)}
        made, stops = self._graph.get_operations(), [visit.start for visit in self.visits[1:]]
        for visit, stop in zip(self.visits, [*stops, end], strict=True):
            ops = (op for op in made[visit.start : stop] if op.device in devices)
            origins = (program.instruction_of(y.op) for y in _tensors(visit.node.outputs[:1]))
            given = map(program.value_of, filter(is_data, _tensors(visit.cotangents)))
            own = [op for op in map(program.instruction_of, ops) if op in needed]
            yield Stage(next(origins, None), next(given, None), own)

    def _may_repeat(self, program: Program, until: int, op: Instruction) -> bool:
        node = program.node_of(op)
        if obstacle([node], Purpose.RECOMPUTE, until):
            return False
        if op.has_body:  # A copy can't be differentiated: its custom gradients know the original.
            return not self._is_recorded
        # An open tape may take a result for a constant, and wouldn't take a copy's for one.
        is_hidden = not op.entry.cut and any(
            any(each.key(x) in each.tracked for x in node.inputs)
            and not each.tracked.issuperset(differentiable_keys(node))
            for each in self._snapshots
        )
        return self._watched.isdisjoint(node.output_keys) and not is_hidden
