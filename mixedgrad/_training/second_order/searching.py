"""What the two optimizers share: a step's checks, its skipping, and their place in Keras."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from mixedgrad._notices import warn_once
from mixedgrad._sources import unwrap
from mixedgrad._tf import keras_internals
from mixedgrad._tf.distribution import read, write
from mixedgrad._training.guard import guard, journal
from mixedgrad._training.second_order.trial_points import Trials


class Landing(NamedTuple):
    """Where a search ended, and the values that the optimizer's variables are to get."""

    point: tf.Tensor
    loss: tf.Tensor  # At the start.
    has_finite_slopes: tf.Tensor
    state: Sequence[tuple[keras.Variable, tf.Tensor]]


def is_finite(*values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in values])


def dot(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(left * right)


def double(number: Any) -> tf.Tensor:
    return tf.convert_to_tensor(number, tf.float64)


def select(condition: tf.Tensor, chosen: Any, otherwise: Any) -> Any:
    """`tf.where` for two structures."""
    return tf.nest.map_structure(lambda a, b: tf.where(condition, a, b), chosen, otherwise)


class SearchingOptimizer(keras.optimizers.Optimizer):
    """An optimizer that calls the loss itself, and so can't be given gradients."""

    logged: str  # The variable that `fit` logs.

    def __init__(self, name: str | None) -> None:
        super().__init__(learning_rate=1.0, name=name)

    def build(self, variables: Sequence[Any]) -> None:
        if not self.built:
            super().build(list(variables))
            self.skipped_steps = self.add_variable((), dtype="int64", name="skipped_steps")
            self._add_state(variables)

    def _add_state(self, variables: Sequence[Any]) -> None:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}

    @property
    def learning_rate(self) -> keras.Variable:
        """Always 1. It is there for the callbacks that log it."""
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        warn_once(f"{type(self).__name__} chooses each step's length, and ignores a learning rate.")

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Raises, since gradients alone aren't enough."""
        raise TypeError(
            f"{type(self).__name__} needs to compute the loss itself. Received: gradients. Call "
            "mixedgrad.attach(model) before fit, or in a step of your own, minimize(fn, variables)."
        )

    def _checked(self, variables: Any) -> list[tf.Variable]:
        """Builds the optimizer on them, if it isn't built."""
        given, name = tf.nest.flatten(variables), type(self).__name__
        if tf.distribute.has_strategy():
            strategy = type(tf.distribute.get_strategy()).__name__
            raise ValueError(
                f"{name} runs on one device. Received: a {strategy}. "
                "Build the model outside the strategy's scope, and load its weights there."
            )
        stored = [unwrap(each) for each in given]
        if not stored or not all(isinstance(each, tf.Variable) for each in stored):
            kinds = [type(each).__name__ for each in given]
            raise TypeError(f"{name} needs one or more variables to train. Received: {kinds}.")
        require_full_precision(name, {each.dtype.name for each in stored})
        for each in (each for each in given if getattr(each, "constraint", None) is not None):
            raise ValueError(
                f"{name} needs variables without constraints. Received: one on {each.name}. Train "
                "a free variable instead, such as the logarithm of one that must be positive."
            )
        keys = list(map(journal.key, stored))
        if len(set(keys)) < len(keys):
            raise ValueError(f"{name} needs distinct variables. Received: one of them twice.")
        with tf.init_scope():
            self.build(given)
        if keys != [journal.key(unwrap(each)) for each in keras_internals.built_variables(self)]:
            raise ValueError(
                f"{name} needs the variables that it was built for, in that order. Received: "
                "others. After freezing or adding a layer, compile with a new optimizer."
            )
        return stored

    def _finish(self, trials: Trials, outcome: Landing) -> None:
        has_loss = is_finite(outcome.loss)
        counts = has_loss & outcome.has_finite_slopes
        trials.finish(outcome.point, counts)
        steps = keras_internals.raw_iterations(self)
        for variable, value in (*outcome.state, (steps, read(steps) + 1)):
            write(variable, tf.where(counts, tf.cast(value, variable.dtype), read(variable)))
        with guard.after_a_search(has_loss, outcome.has_finite_slopes):
            write(self.skipped_steps, read(self.skipped_steps) + tf.cast(~counts, tf.int64))

    def logs(self) -> dict[str, tf.Tensor]:
        names = (self.logged, "skipped_steps") if self.built else ()
        return {name: tf.cast(read(getattr(self, name)), tf.float32) for name in names}


def require_full_precision(name: str, dtypes: set[str]) -> None:
    if others := sorted(dtypes - {"float32", "float64"}):
        raise ValueError(
            f"{name} compares losses that differ in their last digits, and so needs float32 or "
            f"float64. Received: {', '.join(others)}. Build the model under one of those policies, "
            "and give it these weights with set_weights."
        )
