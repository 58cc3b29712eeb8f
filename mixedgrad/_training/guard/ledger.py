"""The variables in which a model's steps note why they skipped, for `fit` to tell the user."""

import dataclasses
import enum
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._tf.distribution import read
from mixedgrad._training.guard.tallies import AnyTally, Tally

_NEVER = 2**62


class Fault(enum.Enum):
    NONE = ""
    LOSS = "the loss was inf or NaN. Look for {causes}"
    STATE = "it would have left inf or NaN in {name}. Look for extreme values in the data"
    GRADIENT = (
        "the gradient of {name} was inf, NaN or too large to square, which no lower loss scale "
        "could mend. Look for a log, root or division at 0 (check_numerics=True names the op)"
    )
    SPIKE = (
        "of a spike: the gradients' norm was over spike_factor times the recent typical one. "
        "Look for outliers in the data or the labels"
    )


@dataclasses.dataclass(frozen=True)
class Cause:
    """Why a step was skipped: what was wrong, where, and the `id` of the optimizer that saw it."""

    fault: Fault
    name: str = ""
    optimizer: int | None = None


HEALTHY, BAD_LOSS = 0, 1


def code_if(condition: tf.Tensor, code: Any, otherwise: Any = HEALTHY) -> tf.Tensor:
    return tf.where(condition, tf.cast(code, tf.int64), tf.cast(otherwise, tf.int64))


class Ledger:
    """A graph can't hold a `Cause`, so its variables hold codes.

    Attributes:
        cause: A variable: why the present or the last step is skipped.
        unexplained: A variable: the first cause that a falling scale can't explain.
        measured: A variable: 1 if a step was applied since the metrics were reset.
        counted: A variable: 1 if a step was applied in this epoch.
        clipped: A variable: 1 if scaled gradients seem to have been clipped as if unscaled.
        used: The optimizers that scale or skip, and that the step has applied, by `id`.
        counting: Those that count the skips. `spare` does where the model has none of ours.
        logged: The names that the step added to its logs.
        has_float16: Whether any of the model's layers computes in it.
    """

    def __init__(self, spare: Tally) -> None:
        self.cause, self.unexplained, self.measured, self.counted, self.clipped = (
            tf.Variable(0, trainable=False, dtype=tf.int64) for _ in range(5)
        )
        self.spare = spare
        self.used: dict[int, AnyTally] = {}
        self.counting: list[Tally] = []
        self.logged: tuple[str, ...] = ()
        self.has_float16 = False
        self._codes = {Cause(Fault.NONE): HEALTHY, Cause(Fault.LOSS): BAD_LOSS}
        self._warnings: set[str] = set()

    @property
    def variables(self) -> list[Any]:
        own = self.cause, self.unexplained, self.measured, self.counted, self.clipped
        return [*own, *self.spare.variables]

    def warn_once(self, message: str) -> None:
        """Once for each model, because the next one's skip is news again."""
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, stacklevel=2)

    def code(self, cause: Cause) -> int:
        return self._codes.setdefault(cause, len(self._codes))

    def codes(self, causes: Sequence[Cause]) -> tf.Tensor:
        return tf.constant(list(map(self.code, causes)), tf.int64)

    def cause_is(self, test: Callable[[Cause], bool]) -> tf.Tensor:
        return tf.gather(list(map(test, self._codes)), read(self.cause))

    def _cause_in(self, variable: tf.Variable) -> Cause:
        return list(self._codes)[int(variable.numpy())]

    def _likely_causes(self) -> str:
        overflow = (
            "activations that overflow float16 (mixedgrad.stabilize(model, x) repairs those), "
        )
        return (
            f"inf or NaN in the data or the labels, {overflow * self.has_float16}a log, root or "
            "division at 0 (check_numerics=True names the op), or too high a learning rate"
        )

    def report(self) -> int:
        """Warns or raises if it is due. Returns how many more steps can't reach the limit."""
        if self.clipped.numpy():
            self.warn_once(
                "The gradients that reach the optimizer are far smaller than the tape's, as if "
                "they had been clipped while they were still multiplied by the loss scale. Then "
                "the model hardly learns. Clip optimizer.get_unscaled_gradients(gradients), or "
                "set clipnorm, global_clipnorm or clipvalue on the optimizer, or leave out "
                "scale_loss, which an attached model doesn't need."
            )
        if self.unexplained.numpy():
            cause = self._cause_in(self.unexplained)
            reason = cause.fault.value.format(name=cause.name, causes=self._likely_causes())
            self.warn_once(
                f"A training step was skipped because {reason}. "
                "Later skips show only in skipped_steps."
            )
        return min(self._skips_left(tally.optimizer) for tally in self.counting)

    def _skips_left(self, optimizer: Any) -> int:
        if optimizer.max_consecutive_skips is None:
            return _NEVER
        skips = int(optimizer.consecutive_skips.numpy())
        left = optimizer.max_consecutive_skips - skips
        last = self._cause_in(self.cause) if left <= 0 else None
        if last is not None and last.fault is not Fault.SPIKE:  # A run of spikes ends by itself.
            scale = min((float(each.scale()) for each in self.used.values()), default=1)
            raise FloatingPointError(
                f"Training needs finite steps. Received: {skips} in a row with an inf or NaN, at a "
                f"loss scale of {scale:g}. They were skipped, and the model's variables are as "
                "they were after its last good step. "
                f"Likely causes: {self._likely_causes()}. "
                "max_consecutive_skips=None lifts this limit."
            )
        return left
