"""Deciding whether a training step counts.

A reason to skip it may show in the loss, in a variable that the step wrote, or in the gradients.
The first one is the step's *cause*. Our optimizer doesn't update once there is a cause. So in the
usual step, which writes nothing after the update, the weights and slots need no copy.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from mixedgrad._scoped import Scoped
from mixedgrad._tape import gradient_tape
from mixedgrad._tf import generators, graphs, keras_internals, resources, xla
from mixedgrad._tf.distribution import read, write
from mixedgrad._tf.patches import Patch, held
from mixedgrad._tf.runtime import unconverted
from mixedgrad._training import gradients, replicas
from mixedgrad._training.guard import journal
from mixedgrad._training.guard.gradient_sums import GradientSums
from mixedgrad._training.guard.ledger import BAD_LOSS, HEALTHY, Cause, Fault, Ledger, code_if
from mixedgrad._training.guard.rollback import Rollback, Updates
from mixedgrad._training.guard.scale_use import ScaleUse, Scaling
from mixedgrad._training.guard.tallies import AnyTally, Tally


class Verdict(NamedTuple):
    """What one `apply` found, on all replicas together."""

    earlier: tf.Tensor  # The code of a cause that was known before the gradients were measured.
    unusable: tf.Tensor
    worst: tf.Tensor  # The position of the variable whose gradient is most at fault.
    spike: tf.Tensor


def _name(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


class Guard:
    """One step on one replica.

    Args:
        ledger: The model's.
        held: Gives the tallies of the optimizers that the model holds.
        metrics: Gives the metrics' variables, which may be inf or NaN in a good step.
        seeds: Gives the states of the model's generators, which a called function may draw from.
        standard: Whether the step is Keras's own.
    """

    def __init__(
        self,
        ledger: Ledger,
        held: Callable[[], list[AnyTally]],
        metrics: Callable[[], list[Any]],
        seeds: Callable[[], list[Any]],
        *,
        standard: bool,
    ) -> None:
        self.journal, self._ledger = journal.Journal(), ledger
        self._held, self._metrics, self._standard = held, metrics, standard
        self._taped: dict[int, Any] = {}  # The last gradient that a tape gave for each variable.
        self._unchecked: dict[int, journal.Backup] = {}
        # What only the last `apply` wrote, and so a bad step didn't. `None` after later checks.
        self._conditional: set[int] | None = None
        self._updates, self._in_update = Updates(set(), []), False
        self.scale_use, self._sums = ScaleUse(), GradientSums(self.journal)
        self._seeds = seeds
        self._drawn_from: list[Any] = []
        write(ledger.cause, HEALTHY)

    def _find(self, code: tf.Tensor) -> None:
        with self.journal.paused():
            earlier = read(self._ledger.cause)
            write(self._ledger.cause, tf.where(earlier == HEALTHY, code, earlier))
        self._conditional = None

    def hear_of(self, call: gradient_tape.GradientCall) -> None:
        if self.journal.is_on_top():
            self.scale_use.hear_of(call)
        elif any(hasattr(source, "handle") for source, _ in call.pairs):
            self.scale_use.unseen = True
        if not self.journal.is_within_reach() or graphs.will_be_vectorized():
            return
        pairs = [(source, found) for source, found in call.pairs if hasattr(source, "trainable")]
        self._taped.update({journal.key(v): found for v, found in pairs if hasattr(v, "handle")})
        self._sums.add(found for _, found in pairs)
        for loss in call.targets if pairs and not call.cotangents else ():
            # A float16 loss may overflow when it is scaled, and still give good gradients.
            if loss.dtype == tf.float16:
                self._find(code_if(tf.reduce_any(tf.math.is_nan(loss)), BAD_LOSS))
            elif loss.dtype.is_floating:
                self._find(code_if(~tf.reduce_all(tf.math.is_finite(loss)), BAD_LOSS))

    def _tallies(self) -> list[AnyTally]:
        return list((self._ledger.used | {id(t.optimizer): t for t in self._held()}).values())

    def _check_writes(self) -> None:
        """Checks the variables that were written since the last check, other than by an update."""
        written, self._unchecked = self._unchecked | self.journal.take_recent(), {}
        if self._conditional is not None:
            self._conditional -= written.keys()
        exempt, skips = journal.keys(self._metrics()) | self._never_restored(), []
        for tally in self._tallies():
            exempt |= journal.keys(tally.variables)
            if not journal.keys(tally.variables).isdisjoint(written):
                self._ledger.used[id(tally.optimizer)] = tally
                skips.append(self._skip_of(tally))
        state = [
            backup
            for key, backup in written.items()
            if key not in exempt and backup.before.dtype.is_floating
        ]
        if state:
            causes = [Cause(Fault.STATE, resources.variable_name(each.handle)) for each in state]
            codes = self._ledger.codes([*causes, Cause(Fault.NONE)])
            self._find(tf.gather(codes, journal.first_spoiled(state)))
        for code in skips:
            self._find(code)

    def _skip_of(self, tally: AnyTally) -> tf.Tensor:
        skipped, spiked = tally.skipped(self.journal.backups)
        spike, gradient = (
            self._ledger.code(Cause(fault, "a weight", id(tally.optimizer)))
            for fault in (Fault.SPIKE, Fault.GRADIENT)
        )
        return code_if(spiked, spike, code_if(skipped, gradient))

    def _never_restored(self) -> set[int]:
        spikes = (each.spikes for each in self._tallies() if isinstance(each, Tally))
        return journal.keys(each.last_norm for each in spikes if each is not None)

    def cause_so_far(self, loss_is_finite: tf.Tensor) -> tf.Tensor:
        self._find(code_if(~loss_is_finite, BAD_LOSS))
        with self.journal.paused():
            if self.journal.is_on_top():  # A branch may not run, so its look wouldn't count.
                self._check_writes()
            return read(self._ledger.cause)

    def hear_of_search(self, has_loss: tf.Tensor, has_slopes: tf.Tensor) -> None:
        steep = self._ledger.code(Cause(Fault.GRADIENT, "a weight"))
        self._find(code_if(~has_loss, BAD_LOSS, code_if(~has_slopes, steep)))

    def note_initial_scale_read(self) -> None:
        self.scale_use.as_number |= self.journal.is_listening and not self._in_update

    def judge_scaling(
        self, tally: Tally, given: Sequence[Any], variables: Sequence[Any], *, called: bool
    ) -> Scaling:
        """Whether these gradients carry the scale. `called`: `scale_loss` has been called."""
        if self._standard:
            return Scaling(scaled=called)
        ours = [each.optimizer for each in (tally, *self._tallies()) if isinstance(each, Tally)]
        scales = journal.keys(each.optimizer.dynamic_scale for each in (tally, *self._tallies()))
        used = called or self.scale_use.as_number or not self.journal.used.isdisjoint(scales)
        if not self.journal.is_on_top():  # From a branch or a loop, the loss's ops can't be seen.
            return Scaling(scaled=used, certain=not used)
        with self.journal.paused():
            return self.scale_use.judge(given, variables, ours, used=used)

    def adopt(self, tally: Tally) -> None:
        self._ledger.used[id(tally.optimizer)] = tally

    @contextlib.contextmanager
    def _updating(self, variables: Sequence[Any]) -> Iterator[None]:
        """What an optimizer writes from usable gradients needs no check of its own."""
        self._unchecked |= self.journal.take_recent()
        self._in_update = True
        try:
            yield
        finally:
            self._in_update = False
        self._updates.written.update(self.journal.take_recent())
        self._updates.weights.extend(variables)

    def _blame(self, optimizer: Any, variables: Sequence[Any], position: tf.Tensor) -> tf.Tensor:
        causes = [Cause(Fault.GRADIENT, _name(each), id(optimizer)) for each in variables]
        return tf.gather(self._ledger.codes(causes), position)

    def run_plain_update(
        self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any], update: Any
    ) -> Any:
        """Runs Keras's own `apply`. To check its gradients is cheaper than to check its slots.

        That is enough only for Keras's formulas in float32, whose results are then finite.
        """
        is_trusted = type(optimizer).__module__.startswith("keras.") and all(
            tf.as_dtype(variable.dtype).size >= 4 for variable in variables
        )
        in_order = 0 < len(grads) == len(variables)
        if self._in_update or not (is_trusted and in_order and self.journal.is_within_reach()):
            return update()
        with self.journal.paused():
            if self.journal.is_on_top():
                self._check_writes()
        health = gradients.examine(grads, variables, values_are_clipped=bool(optimizer.clipvalue))
        self._find(code_if(health.unusable, self._blame(optimizer, variables, health.worst)))
        with self._updating(variables):
            return update()

    def run_update(
        self, tally: Tally, variables: Sequence[Any], update: Callable[[], Verdict]
    ) -> None:
        """Runs an `apply` of ours, which must respect `cause_so_far`."""
        known = set(self.journal.backups)
        with self._updating(variables):
            verdict = update()
        first_written = self.journal.backups.keys() - known
        spike = self._ledger.code(Cause(Fault.SPIKE, optimizer=id(tally.optimizer)))
        blamed = self._blame(tally.optimizer, variables, verdict.worst)
        own = code_if(verdict.unusable, blamed, code_if(verdict.spike, spike))
        with self.journal.paused():
            write(self._ledger.cause, code_if(verdict.earlier == HEALTHY, own, verdict.earlier))
        on_top = self.journal.is_on_top()
        self._conditional = first_written - journal.keys(tally.variables) if on_top else None

    def look_for_clipping(self, given: Sequence[Any], variables: Sequence[Any], scale: Any) -> None:
        """Clipping that forgets the scale leaves gradients near 1, where the tape's were large."""
        pairs = [
            (taped, gradient)
            for gradient, variable in zip(given, variables, strict=True)
            for taped in [self._taped.get(journal.key(variable))]
            if gradient is not None and taped is not None and taped is not gradient
            if graphs.is_in_scope(gradients.values_of(taped))
        ]
        if pairs:
            taped, passed = map(gradients.peak, zip(*pairs, strict=True))
            suspect = (passed > 0) & (passed <= 16) & (taped > 32 * passed) & (scale >= 256)
            with self.journal.paused():
                flag = code_if(suspect & (taped < 1e3 * scale), 1, read(self._ledger.clipped))
                write(self._ledger.clipped, flag)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Finds the seeds and the sums of gradients, which a skip doesn't always restore."""
        sums = contextlib.nullcontext() if self._standard else self._sums.following()
        with generators.listening(self._drawn_from.append), sums:
            yield

    def finish(self) -> tf.Tensor:
        """Returns whether the step is skipped, having taken it back if so."""
        with self.journal.paused():
            return self._finish()

    def _finish(self) -> tf.Tensor:
        ledger = self._ledger
        self._check_writes()
        if self._conditional is None:
            write(ledger.cause, replicas.agreed_cause(read(ledger.cause)))
        ours = [each for each in self._tallies() if isinstance(each, Tally)]
        used = [each for each in ours if id(each.optimizer) in ledger.used]
        ledger.counting = used or ours or [ledger.spare]
        skipped = xla.shared(read(ledger.cause) != HEALTHY)
        rollback = Rollback(
            *(ledger, self.journal.backups, self._updates, self._metrics(), self._standard),
            seeds=lambda: journal.keys([*self._seeds(), *self._drawn_from]),
            sums=set() if self._standard else self._sums.keys(),
        )
        rollback.finish(skipped, self._never_restored() | (self._conditional or set()))
        return skipped


CURRENT = Scoped[Guard | None](None)


def after_a_search(
    has_loss: tf.Tensor, has_slopes: tf.Tensor
) -> contextlib.AbstractContextManager[None]:
    """Takes a second-order optimizer's verdict. What it writes inside outlasts a skip."""
    if (guard := CURRENT.value) is None or not guard.journal.is_within_reach():
        return contextlib.nullcontext()
    guard.hear_of_search(has_loss, has_slopes)
    return guard.journal.paused()


def _wrap_plain_apply(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if (guard := CURRENT.value) is None:
            return original(optimizer, grads, trainable_variables)
        given = None if trainable_variables is None else list(trainable_variables)
        variables = keras_internals.built_variables(optimizer) if given is None else given
        update = functools.partial(original, optimizer, grads, given)
        return guard.run_plain_update(optimizer, grads, variables, update)

    return unconverted(apply)


@contextlib.contextmanager
def watching(guard: Guard, *, plain_optimizers: bool) -> Iterator[None]:
    """`plain_optimizers`: whether the step may apply one that isn't ours."""
    with (
        CURRENT.set(guard),
        journal.writing_to(guard.journal),
        guard.following(),
        gradient_tape.reporting_to(guard.hear_of),
        held(*[Patch(keras.optimizers.Optimizer, "apply", _wrap_plain_apply)] * plain_optimizers),
    ):
        yield
