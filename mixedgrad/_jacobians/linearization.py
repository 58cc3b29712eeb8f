"""The steps between some sources and targets, to be run backward or forward."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._jacobians import forward_mode
from mixedgrad._memory.checkpoints.restoring import all_restored
from mixedgrad._record import writes
from mixedgrad._record.record import Record
from mixedgrad._rules import Adjoint, Step, Walker, entry_for
from mixedgrad._rules.walker import Visit
from mixedgrad._sources import Leaf


@dataclasses.dataclass(frozen=True)
class Linearization:
    """The pruned record of a computation. Its maps take and return wide tensors."""

    walk: Walker
    steps: list[Step]
    targets: Sequence[Leaf]
    sources: Sequence[Leaf]
    is_checked: bool = False  # By `check_numerics`.

    @classmethod
    def of(
        cls, record: Record, targets: Sequence[Leaf], sources: Sequence[Leaf]
    ) -> "Linearization":
        snapshot = record.snapshot()

        def keyed(leaf: Leaf, key: int | None) -> Leaf:
            return leaf if key == leaf.key else dataclasses.replace(leaf, key=key)

        targets = [keyed(leaf, snapshot.key(leaf.tensor)) for leaf in targets]
        sources = [
            keyed(leaf, key if leaf.differentiable and key in snapshot.tracked else None)
            for leaf in sources
            for key in [snapshot.key(leaf.tensor)]
        ]
        ends, starts = ([leaf.key for leaf in leaves] for leaves in (targets, sources))
        if record.is_of_a_function:
            writes.require_none_between(snapshot.marks, starts, ends)
        steps = snapshot.steps(ends, starts)
        if not record.persistent:
            record.release(snapshot)
        walk: Any = record.walker
        walk = dataclasses.replace(walk, checker=record.checker)
        return cls(walk, steps, targets, sources, record.checker is not None)

    def is_opaque(self) -> bool:
        return any(entry_for(node.type).opaque for node, _ in self.steps)

    def pull_back_once(
        self, cotangents: Sequence[Adjoint], declined: Any = None, visits: list[Visit] | None = None
    ) -> list[Adjoint]:
        """Uses up the steps, which frees tensors as it goes. Sparse adjoints stay sparse."""
        seeds = zip((target.key for target in self.targets), cotangents, strict=True)
        return self.walk.run(
            self.steps, seeds, [source.key for source in self.sources], declined, visits
        )

    def pull_back(self, *cotangents: tf.Tensor) -> list[tf.Tensor | None]:
        adjoints = dataclasses.replace(self, steps=list(self.steps)).pull_back_once(cotangents)
        return [None if adjoint is None else tf.convert_to_tensor(adjoint) for adjoint in adjoints]

    def push_forward(self, *tangents: tf.Tensor | None) -> list[tf.Tensor | None]:
        seeds: dict[int, tf.Tensor] = {}
        for source, tangent in zip(self.sources, tangents, strict=True):
            if source.key is not None and tangent is not None:
                seeds[source.key] = seeds[source.key] + tangent if source.key in seeds else tangent
        targets = [(target.key, target.tensor) for target in self.targets]
        return forward_mode.push(self.walk, all_restored(self.steps, self.walk), seeds, targets)
