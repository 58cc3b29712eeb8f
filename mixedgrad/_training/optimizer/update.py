"""One replica's update: judge the gradients, apply them or not, and count the step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._tf import xla
from mixedgrad._training import gradients
from mixedgrad._training.guard import guard
from mixedgrad._training.guard.ledger import HEALTHY
from mixedgrad._training.guard.tallies import Tally
from mixedgrad._training.optimizer import (
    compiled_update,
    conditional,
    masters,
    rounding,
    shared_traces,
)


@dataclasses.dataclass(frozen=True)
class Update:
    """Of these variables, by the optimizer that `tally` counts for."""

    tally: Tally
    variables: list[Any]
    master_of: masters.Masters
    apply_inner: Callable[[Sequence[Any], Sequence[Any]], Any]
    unscaled: Callable[[Sequence[Any]], list[Any]]

    def run(self, grads: Sequence[Any], cause: tf.Tensor) -> guard.Verdict:
        """`grads` are summed over replicas. `cause` is any earlier reason to skip."""
        inner = self.tally.optimizer.inner_optimizer
        return compiled_update.run(self._run, inner, self.variables, grads, cause)

    def _run(self, grads: Sequence[Any], cause: tf.Tensor) -> guard.Verdict:
        optimizer, spikes, variables = self.tally.optimizer, self.tally.spikes, self.variables
        grads = list(map(gradients.laid_out, self.unscaled(grads)))
        inner, whole = optimizer.inner_optimizer, list(grads)
        is_clipped = gradients.is_clipped_by(inner)
        if is_clipped or spikes is not None:
            whole = list(map(gradients.merged, grads, variables))
        health = gradients.examine(whole, variables, values_are_clipped=bool(inner.clipvalue))
        usable, spike = (cause == HEALTHY) & ~health.unusable, tf.constant(False)
        if spikes is not None:
            spike = spikes.judge(health.norm(), optimizer.spike_factor, usable)
        applied, given = xla.shared(usable & ~spike), whole if is_clipped else list(grads)
        if optimizer.master_weights:
            step = functools.partial(self._on_masters, given)
        else:
            step = functools.partial(rounding.apply, inner, self.apply_inner, given, variables)
        conditional.run_if(applied, step)
        self.tally.count(applied=applied, skipped=~applied, overflowed=~usable, spiked=spike)
        return guard.Verdict(cause, health.unusable, health.worst, spike)

    def _on_masters(self, grads: Sequence[Any]) -> None:
        inner = self.tally.optimizer.inner_optimizer
        with (
            masters.in_step(self.master_of, inner, self.variables) as updated,
            shared_traces.by_shape(inner, updated),
        ):
            self.apply_inner(list(map(widen, grads)), updated)
