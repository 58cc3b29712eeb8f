"""Keeping recomputed ops from running early, or from being merged with their originals."""

from collections.abc import Collection, Container, Sequence

import tensorflow as tf

from mixedgrad._dtypes import is_data
from mixedgrad._memory.recompute.backward import Stage, is_given
from mixedgrad._rules.declared import held_back
from mixedgrad._rules.registry import Rerun, entry_for
from mixedgrad._rules.walker import Walker
from mixedgrad._tf import rewiring, xla
from mixedgrad._tf.runtime import key_of

# Enough for the norms and activations between two products.
_MOST_USES = 3


class Gates:
    """Follows the stages in order, and knows what a copy made in each should wait for."""

    def __init__(self, stages: Sequence[Stage], walker: Walker) -> None:
        self._walker, self._loose_ends = walker, _loose_ends(stages)
        self._finished: list[tf.Tensor] = []
        self._since: list[Stage] = []  # From the stage whose cotangent is the gate.
        self._gate: tf.Tensor | None = None
        self._uses = _MOST_USES

    def enter(self, stage: Stage) -> None:
        # A product's result is in memory anyway. Another cotangent may exist only inside a kernel.
        if stage.cotangent is not None and _is_from_product(stage.cotangent):
            self._move_to(stage, uses=0)
        elif stage.cotangent is not None and self._uses >= _MOST_USES:
            self._move_to(stage, uses=_MOST_USES)
        self._since.append(stage)

    def start_afresh(self) -> None:
        """The next stage's gate will be its own cotangent."""
        self._uses = _MOST_USES

    def _move_to(self, stage: Stage, uses: int) -> None:
        passed = (op for each in self._since for op in each.ops)
        self._finished += [op.outputs[0] for op in passed if op in self._loose_ends]
        self._since, self._gate, self._uses = [], stage.cotangent, uses

    def dependencies(self) -> list[tf.Tensor]:
        """Without XLA, control edges from these do both jobs."""
        finished, self._finished = self._finished, []
        self.start_afresh()
        return [each for each in (self._gate, *finished) if each is not None]

    def barrier(
        self, ops: Collection[tf.Operation], copied: Container[int]
    ) -> dict[int, tf.Tensor]:
        """Under XLA, what the copies of `ops` should read in place of some of their inputs."""
        if self._gate is None:
            return {}
        starts = _starting_points(ops, copied)
        graph = self._gate.graph
        before = graph.num_operations()
        *values, passed = held_back([*starts, self._gate], self._finished, self._walker)
        added = graph.get_operations()[before:]
        rewiring.note_as_late(graph, added)
        # XLA takes out of a barrier what nothing reads behind it.
        for op, index, tensor in [read for stage in self._since for read in stage.reads()]:
            if tensor is self._gate:
                rewiring.redirect(op, index, passed)
        self._since[0].ops[:0] = added
        self._finished, self._gate, self._uses = [], passed, self._uses + 1
        return dict(zip(map(key_of, starts), values, strict=True))


def delay_draws(forward: Sequence[tf.Operation]) -> None:
    """Makes each stateless draw wait for the product before it.

    A draw depends on its seed alone, so on a CPU XLA would hold all of them from the start.
    """
    product = None
    for op in forward:
        keys = [index for index, x in enumerate(op.inputs) if x.dtype == tf.uint64]
        if keys and product is not None and op.type.startswith("Stateless"):
            before = op.graph.num_operations()
            (key,) = xla.tied([op.inputs[keys[0]]], product.outputs[:1])
            rewiring.redirect(op, keys[0], key)
            rewiring.note_as_late(op.graph, op.graph.get_operations()[before:])
        product = op if _is_product(op) and op.outputs[0].dtype.is_floating else product


def _is_product(op: tf.Operation) -> bool:
    return op.type == "XlaDotV2" or entry_for(op.type).terms is not None


def _is_from_product(tensor: tf.Tensor) -> bool:
    while entry_for(tensor.op.type).rerun is Rerun.VIEW or tensor.op.type == "Transpose":
        tensor = tensor.op.inputs[tensor.value_index]
    return _is_product(tensor.op)


def _loose_ends(stages: Sequence[Stage]) -> set[tf.Operation]:
    """The sums that end in a weight's gradient.

    A scheduler likes to leave them for last, and meanwhile holds their large operands.
    """
    leads_on: set[tf.Operation] = set()
    ends = set()
    for op in (op for stage in reversed(stages) for op in reversed(stage.ops)):
        if op not in leads_on and (_is_product(op) or op.type in ("BiasAddGrad", "Sum")):
            ends.add(op)
        if _is_product(op) or op in leads_on:
            leads_on.update(x.op for x in op.inputs)
    return ends


def _starting_points(ops: Collection[tf.Operation], copied: Container[int]) -> list[tf.Tensor]:
    """Inputs to hold back, so that no op is the same as its original to a compiler."""
    found = {}
    for op in ops:
        kept = [x for x in op.inputs if x.op not in ops and key_of(x) not in copied]
        gateable = list(filter(is_data, kept))
        chosen = [x for x in gateable if not is_given(x)]
        if not chosen and len(kept) == len(op.inputs):
            chosen = sorted(gateable, key=lambda x: x.op.type == "Const")[:1]
        found.update({key_of(x): x for x in chosen})
    return list(found.values())
