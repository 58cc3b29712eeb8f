"""Finding out whether a step of the user's own has multiplied its loss by the loss scale.

To read the scale proves nothing, since a step may only log it. In a graph, the loss either depends
on the scale's variable or doesn't. A Python number or an eager step shows no such dependence,
so there the loss's last factors are compared with the scale.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mixedgrad._rules import entry_for
from mixedgrad._tape.factors import Factors
from mixedgrad._tape.gradient_tape import GradientCall
from mixedgrad._tf import graphs
from mixedgrad._tf.distribution import read
from mixedgrad._tf.runtime import key_of
from mixedgrad._training import gradients
from mixedgrad._training.guard import journal
from mixedgrad._upstream import upstream

# A step may divide the scale by the number of replicas, or of accumulated batches, up to this.
_MOST_SHARES = 64
# No loss's own weight is this large and also equal to the scale.
_TOO_LARGE_FOR_A_WEIGHT = 256

DOUBT = (
    "This train_step reads the loss scale, and mixedgrad can't tell whether it multiplies its loss "
    "by it. It assumes that the step {}. If the step does scale, differentiate "
    "optimizer.scale_loss(loss) instead. If it only logs the scale, leave that out: fit logs "
    "loss_scale by itself."
)


class Scaling(NamedTuple):
    scaled: bool
    certain: bool = True


class _Evidence(NamedTuple):
    """What is kept of one call of `gradient`."""

    ends: list[tf.Tensor]  # Its targets, and any cotangents that it was given.
    factors: Factors
    gradients: dict[int, Any]  # By the variable's key.


def _size(value: Any) -> float | None:
    known = tf.get_static_value(value) if isinstance(value, tf.Tensor) else None
    return None if known is None else float(np.max(np.abs(known), initial=0))


def _sizes(factors: Factors) -> list[float]:
    quotients = (size and 1 / size for size in map(_size, factors.divisors))
    return [size for size in (*map(_size, factors.multipliers), *quotients) if size]


def _ops_behind(tensors: Iterable[Any]) -> set[tf.Operation]:
    """Through the variables that the graph assigns, too."""

    def earlier(op: tf.Operation) -> list[tf.Operation]:
        users = (user for y in op.outputs if y.dtype == tf.resource for user in y.consumers())
        return [*(x.op for x in op.inputs), *(u for u in users if entry_for(u.type).assigns)]

    ends = filter(tf.is_symbolic_tensor, map(gradients.values_of, tensors))
    return set(upstream((each.op for each in ends), earlier))


def _readers(ops: Iterable[tf.Operation], handles: set[int]) -> set[str]:
    """The types of the ops that take one of these variables."""
    captures = graphs.captures(graphs.current_graph()) if ops else []
    inside = {key_of(inner) for outer, inner in captures if key_of(outer) in handles}
    return {op.type for op in ops if not inside.isdisjoint(map(key_of, op.inputs))}


@dataclasses.dataclass
class ScaleUse:
    """The evidence of one step.

    Attributes:
        as_number: Whether the step has read `initial_scale`, which is a Python number.
        unseen: Whether a tape was used in a loop, a branch or a called function.
    """

    as_number: bool = False
    unseen: bool = False
    _calls: list[_Evidence] = dataclasses.field(default_factory=list)

    def hear_of(self, call: GradientCall) -> None:
        found = {journal.key(v): each for v, each in call.pairs if hasattr(v, "handle")}
        factors = call.factors._replace(multipliers=[*call.factors.multipliers, *call.cotangents])
        if found:
            self._calls.append(_Evidence([*call.targets, *call.cotangents], factors, found))

    def judge(
        self,
        given: Sequence[Any],
        variables: Sequence[Any],
        optimizers: Sequence[Any],
        *,
        used: bool,
    ) -> Scaling:
        """For gradients that reach an optimizer. Any of the `optimizers`' scales will do.

        `variables` may be empty. `used` says whether the step has read a scale in any way.
        """
        keys, eager = journal.keys(variables), tf.executing_eagerly()
        calls = [call for call in self._calls if not keys or not keys.isdisjoint(call.gradients)]
        scales = {float(each._initial_scale) for each in optimizers}
        scales |= {float(read(each.dynamic_scale)) for each in optimizers if eager}
        handles = journal.keys(each.dynamic_scale for each in optimizers)
        behind_loss = _ops_behind(end for call in calls for end in call.ends)
        readers = _readers(behind_loss, handles)
        sizes = [size for call in calls for size in _sizes(call.factors)]
        as_number = eager or self.as_number
        is_factor = any(
            s in scales and (s >= _TOO_LARGE_FOR_A_WEIGHT or (used and as_number)) for s in sizes
        )
        if "ReadVariableOp" in readers or is_factor:
            return Scaling(scaled=True)
        if not used:
            return Scaling(scaled=False)
        taped = [each for call in calls for each in call.gradients.values() if each is not None]
        is_hidden = as_number and any(call.factors.hidden for call in calls)
        if readers or is_hidden or self.unseen or not taped:
            return Scaling(scaled=True, certain=False)
        if _scaled_afterwards([g for g in given if g is not None], taped, handles, scales):
            return Scaling(scaled=True, certain=False)
        largest = max(sizes, default=1) if as_number else 1
        return Scaling(scaled=largest > max(min(scales) / _MOST_SHARES, 1), certain=largest <= 1)


def _scaled_afterwards(
    given: Sequence[Any], taped: Sequence[Any], handles: set[int], scales: set[float]
) -> bool:
    """Whether the scale may have gone into the gradients on their way from the tape."""
    if tf.executing_eagerly():
        growth = max(min(scales) / _MOST_SHARES, 1)
        return bool(given) and bool(gradients.peak(given) > growth * gradients.peak(taped))
    since = _ops_behind(given) - _ops_behind(taped)
    numbers = (_size(op.outputs[0]) for op in since if op.type == "Const" and _is_float(op))
    return bool(_readers(since, handles)) or not scales.isdisjoint(numbers)


def _is_float(op: tf.Operation) -> bool:
    return op.outputs[0].dtype.is_floating
