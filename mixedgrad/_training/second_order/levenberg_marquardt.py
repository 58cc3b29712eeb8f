"""Levenberg-Marquardt."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._checks import is_number, require
from mixedgrad._functional.arguments import require_function
from mixedgrad._tf.distribution import read
from mixedgrad._tf.runtime import converted, unconverted
from mixedgrad._training.second_order import damped_systems
from mixedgrad._training.second_order.damping import DampingSearch
from mixedgrad._training.second_order.searching import (
    Landing,
    SearchingOptimizer,
    is_finite,
    require_full_precision,
)
from mixedgrad._training.second_order.trial_points import Function, Trials


def _residuals(name: str, values: Any) -> list[tf.Tensor]:
    given = tf.nest.flatten(values)
    tensors = [tf.convert_to_tensor(each) for each in given if each is not None]
    is_sized = all(each.shape.is_fully_defined() for each in tensors)
    if (
        len(tensors) < len(given)
        or not is_sized
        or not any(map(math.prod, (x.shape for x in tensors)))
    ):
        raise ValueError(
            f"{name} needs one or more residuals, in tensors of known shapes. Received: "
            f"{[getattr(each, 'shape', each) for each in given]}. Trace the step for each shape "
            "of batch, and leave residuals out by a weight of 0."
        )
    require_full_precision(name, {each.dtype.name for each in tensors})
    return tensors


@keras.saving.register_keras_serializable("mixedgrad")
class LevenbergMarquardt(SearchingOptimizer):
    """Damped Gauss-Newton steps for a sum of squares, on a large batch and a small network.

    A step solves (JᵀJ + λI) δ = -Jᵀr in float64, for the residuals r and their Jacobian J. It is
    then bent by geodesic acceleration (Transtrum and Sethna, 2012), and taken if the loss falls.
    The damping λ adapts by itself.

    Examples:
        >>> rate, optimizer = tf.Variable(1.0), LevenbergMarquardt()
        >>> times = tf.constant([1.0, 2.0, 3.0])
        >>> for _ in range(5):
        ...     loss = optimizer.minimize(lambda: tf.exp(-rate * times) - 0.5**times, [rate])
        >>> round(float(rate), 4)
        0.6931

    Args:
        max_bytes: The memory for its matrices. With more than about √(`max_bytes` / 43) of both
            weights and residuals, which is 5,000 by default, it uses conjugate gradients.
        name: As for any Keras optimizer.

    Attributes:
        damping: The λ that the next step tries first, or 0 before any step has moved.
        skipped_steps: The number of steps that began with an inf or NaN.
    """

    logged = "damping"

    def __init__(self, max_bytes: int = 2**30, *, name: str | None = None) -> None:
        is_size = is_number(max_bytes) and 1 <= max_bytes < math.inf
        require(is_size, "be a finite number of bytes, at least 1", max_bytes=max_bytes)
        super().__init__(name)
        self.max_bytes = int(max_bytes)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"max_bytes": self.max_bytes}

    def _add_state(self, variables: Sequence[Any]) -> None:
        self.damping = self.add_variable((), dtype="float64", name="damping")

    @unconverted
    def minimize(self, fn: Callable[[], Any], variables: Any) -> tf.Tensor:
        """Takes one step, and returns the sum of the squared residuals from before it.

        Args:
            fn: Returns the residuals, in a tensor or any nested structure. It is fastest if each
                has the examples on its first axis. It is called several times, and only the first
                call's writes last.
            variables: What to train, in any nested structure.
        """
        require_function(fn)
        return self._step(converted(fn), converted(fn), variables)

    def _step(
        self, first: Function, again: Function, variables: Any, l2: Sequence[float] = ()
    ) -> tf.Tensor:
        """`l2` has the coefficient of each variable's sum of squares in the loss."""
        name, stored = type(self).__name__, self._checked(variables)
        trials = Trials(
            lambda: _residuals(name, first()), lambda: _residuals(name, again()), stored
        )
        each = np.repeat(l2 or [0.0] * len(stored), [math.prod(x.shape) for x in stored])
        system = damped_systems.system_for(trials.linear, trials.first_values, each, self.max_bytes)
        search = DampingSearch(trials, system, each)
        point, damping = search.run(read(self.damping))
        has_slopes = is_finite(search.gradient, system.scale)
        self._finish(trials, Landing(point, search.loss, has_slopes, [(self.damping, damping)]))
        return tf.cast(search.loss, trials.outputs[0].dtype)
