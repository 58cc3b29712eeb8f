"""Taking a skipped step back, and counting it once, however many optimizers it applied."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mixedgrad._tf import distribution, graphs, keras_internals
from mixedgrad._tf.distribution import read, write
from mixedgrad._training.guard import journal
from mixedgrad._training.guard.ledger import HEALTHY, Fault, Ledger, code_if
from mixedgrad._training.guard.tallies import AnyTally, Backups, KerasTally

# A restored seed repeats its draws. After this many skips in a row, the draws may be the cause.
_SKIPS_BEFORE_NEW_DRAWS = 20

Conditions = dict[int, tf.Tensor]  # For some backups, by key: when a skip is to restore them.


class Updates(NamedTuple):
    """The keys of what a step's optimizers wrote, and the weights that they were given."""

    written: set[int]
    weights: list[Any]


@dataclasses.dataclass(frozen=True)
class Rollback:
    """Takes back one step on one replica.

    Attributes:
        standard: Whether the step is Keras's own.
        seeds: Gives the keys of the random generators' states.
        sums: The keys of the variables that gradients were written to.
    """

    ledger: Ledger
    backups: Backups
    updates: Updates
    metrics: Sequence[Any]
    standard: bool
    seeds: Callable[[], set[int]]
    sums: set[int]

    def finish(self, skipped: tf.Tensor, left_alone: set[int]) -> None:
        if graphs.under_xla():  # Selects fuse, while a branch would make a GPU wait for the host.
            self._take_back(skipped, left_alone)
        else:
            tf.cond(skipped, lambda: self._take_back(None, left_alone), lambda: None, name="undo")
        for flag in (self.ledger.measured, self.ledger.counted):
            write(flag, code_if(skipped, read(flag), 1))
        for tally in self.ledger.counting:  # The step may have applied none of them.
            in_a_row = tally.optimizer.consecutive_skips
            write(in_a_row, code_if(skipped, read(in_a_row), 0))

    def _caused_by(self, fault: Fault, tally: AnyTally | None = None) -> tf.Tensor:
        owner = None if tally is None else id(tally.optimizer)
        return self.ledger.cause_is(lambda cause: (cause.fault, cause.optimizer) == (fault, owner))

    def _take_back(self, when: tf.Tensor | None, left_alone: set[int]) -> None:
        """`when` is `None` in a branch that only a skipped step takes."""
        skipped = tf.constant(True) if when is None else when
        conditions = self._for_sums() | self._for_seeds() | self._for_keras_scales()
        for key, backup in self.backups.items():
            if key not in left_alone:
                backup.restore(skipped & conditions[key] if key in conditions else when)
        self._note_if_unexplained(skipped)
        if distribution.is_this_replicas_turn(self.ledger.cause):
            self._count(skipped)

    def _keras_tallies(self) -> list[KerasTally]:
        return [tally for tally in self.ledger.used.values() if isinstance(tally, KerasTally)]

    def _for_keras_scales(self) -> Conditions:
        """Where Keras's wrapper was right to lower its scale, that stands."""
        return {
            key: ~(self._caused_by(Fault.GRADIENT, tally) | self.standard)
            for tally in self._keras_tallies()
            for key in journal.keys(tally.variables)
        }

    def _for_seeds(self) -> Conditions:
        in_a_row = read(self.ledger.counting[0].optimizer.consecutive_skips)
        start = self.backups.get(journal.key(self.ledger.counting[0].optimizer.consecutive_skips))
        earlier = in_a_row if start is None else start.before
        return dict.fromkeys(self.seeds(), earlier < _SKIPS_BEFORE_NEW_DRAWS)

    def _for_sums(self) -> Conditions:
        """Sums of gradients that a step keeps by hand, and has just applied and cleared.

        If the optimizer refused them, the fault may lie in an earlier batch's share. Restoring
        them would then bring the same skip back for ever.
        """
        if not self.sums:
            return {}
        refused = self.ledger.cause_is(lambda cause: cause.optimizer is not None)
        optimizers = [tally.optimizer for tally in self.ledger.used.values()]
        weights = [v for each in optimizers for v in keras_internals.built_variables(each)]
        slots = [v for each in optimizers for v in each.variables]
        others = journal.keys([*weights, *self.updates.weights, *slots, *self.metrics])
        sums = self.sums - others - self.updates.written
        return {
            key: ~(refused & tf.reduce_all(backup.now() == 0))
            for key, backup in self.backups.items()
            if key in sums and backup.before.dtype.is_floating
        }

    def _note_if_unexplained(self, skipped: tf.Tensor) -> None:
        ledger, first = self.ledger, read(self.ledger.unexplained)
        explained = [
            self._caused_by(Fault.GRADIENT, t) & t.can_fall() for t in ledger.used.values()
        ]
        news = skipped & ~tf.reduce_any([False, *explained]) & (first == HEALTHY)
        write(ledger.unexplained, code_if(news, read(ledger.cause), first))

    def _count(self, skipped: tf.Tensor) -> None:
        # A step of the user's own may be holding scaled gradients, which a new scale would distort.
        # So a bad loss leaves its scale alone. Spoiled state may be those very gradients.
        spoiled = self._caused_by(Fault.STATE)
        lowers_all = spoiled | (self._caused_by(Fault.LOSS) & self.standard)
        for theirs in () if self.standard else self._keras_tallies():
            theirs.halve(spoiled)
        for tally in self.ledger.counting:
            tally.count(
                applied=tf.constant(False),
                skipped=skipped,
                overflowed=self._caused_by(Fault.GRADIENT, tally) | lowers_all,
                spiked=self._caused_by(Fault.SPIKE, tally),
            )
