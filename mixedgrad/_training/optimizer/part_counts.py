"""What an accumulation of gradients holds beside Keras's accumulators, and how they are reweighed.

Keras divides its accumulators by the number of steps. So after j parts they are kept at j times the
weighted mean of the parts' gradients. Each new part multiplies them by a *carry*, which is 1 if all
parts have the same count.

It is saved as the group `mixedgrad_parts` of the optimizer's entry, in format 3: `format_version`,
the optimizer's `iterations`, each loss's `count_<k>`, and for each loss after the first, its own
share `sum_<k>_<i>` of the i-th accumulator.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._scoped import Scoped
from mixedgrad._tf import distribution, keras_internals
from mixedgrad._training.gradients import is_overwritten
from mixedgrad._training.optimizer import saved_state

NAME = "mixedgrad_parts"
CARRY = Scoped[tf.Tensor | None](None)  # That of the part whose gradients are being applied.

Apply = Callable[[Sequence[Any], Sequence[Any]], Any]


class PartCounts(keras_internals.Saveable):
    """Variables that are made when first needed, since the loss decides which those are."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy, self._saved, self._unsaved = strategy, {}, {}  # type: ignore[var-annotated]

    def _obj_type(self) -> str:
        return "Metric"  # The kind of which Keras saves least.

    def __dir__(self) -> list[str]:
        return []  # Keras saves whatever this leads it to.

    def __reduce__(self) -> tuple[Any, ...]:
        return _holding, (self.values(),)

    def get(self, name: str, like: Any = None, *, saved: bool = True) -> tf.Variable:
        """A float32 scalar, or a variable with the shape and dtype of `like`. It starts at zero."""
        held = self._saved if saved else self._unsaved
        spec = tf.TensorSpec([]) if like is None else tf.TensorSpec(like.shape, like.dtype)

        def create() -> None:
            zeros = tf.zeros(spec.shape, spec.dtype)
            held[name] = tf.Variable(zeros, trainable=False, name=f"{NAME}/{name}")

        if name not in held or not spec.is_compatible_with(tf.TensorSpec.from_spec(held[name])):
            distribution.once_in_scope(self._strategy, create)
        return held[name]

    def values(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(each.numpy()) for name, each in self._saved.items()}

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._saved.items():
            if name not in values:
                variable.assign(tf.zeros_like(variable))
        for name, value in values.items():
            self.get(name, value).assign(value)

    def save_own_variables(self, store: Any) -> None:
        store["format_version"] = np.int32(3)
        for name, value in self.values().items():
            store[name] = value

    def load_own_variables(self, store: Any) -> None:
        self.assign(read(store))


def _holding(values: Mapping[str, np.ndarray]) -> PartCounts:
    counts = PartCounts(tf.distribute.get_strategy())
    counts.assign(values)
    return counts


def read(store: Any) -> dict[str, np.ndarray]:
    values = {key: np.asarray(store[key]) for key in store.keys()}  # noqa: SIM118 (not a dict)
    saved_state.require_known(int(values.pop("format_version", 3)))
    return values


def of(optimizer: keras.optimizers.Optimizer) -> PartCounts | None:
    """Those of an optimizer that accumulates. A wrapper shares them with the one inside it."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if not inner.gradient_accumulation_steps:
        return None
    counts = vars(inner).get(NAME) or PartCounts(keras_internals.strategy_of(inner))
    for each in (optimizer, inner):
        keras_internals.set_untracked(each, NAME, counts)
    return counts


def hand_over(old: keras.optimizers.Optimizer, new: keras.optimizers.Optimizer) -> None:
    if NAME in vars(old):
        keras_internals.set_untracked(new, NAME, vars(old)[NAME])


def steps_taken(optimizer: keras.optimizers.Optimizer) -> tf.Tensor:
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return distribution.read(keras_internals.raw_iterations(inner))


def position(optimizer: keras.optimizers.Optimizer) -> tf.Tensor:
    """The number of parts that its accumulators hold."""
    return tf.cast(steps_taken(optimizer) % optimizer.gradient_accumulation_steps, tf.float32)


def are_lost(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether it is in the middle of an accumulation whose counts it doesn't have."""
    counts = of(optimizer)
    if counts is None or not position(optimizer):
        return False
    return bool(steps_taken(optimizer) != counts.values().get("iterations", -1))


def carrying(inner: keras.optimizers.Optimizer, apply: Apply, carry: tf.Tensor | None) -> Apply:
    """`apply`, as if the accumulators had first been multiplied by `carry`."""
    if carry is None:
        return apply

    def corrected(gradient: Any, variable: Any) -> Any:
        if gradient is None or is_overwritten(variable):
            return gradient
        held = tf.convert_to_tensor(keras_internals.accumulator(inner, variable))
        change = held * tf.cast((carry - 1) * (inner.loss_scale_factor or 1), held.dtype)
        return tf.cast(tf.convert_to_tensor(gradient), held.dtype) + change

    return lambda grads, variables: apply(list(map(corrected, grads, variables)), variables)
