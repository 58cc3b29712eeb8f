"""L-BFGS."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._checks import require_count
from mixedgrad._functional.arguments import require_function
from mixedgrad._tf.distribution import read
from mixedgrad._tf.runtime import converted, unconverted
from mixedgrad._training.second_order import line_search
from mixedgrad._training.second_order.searching import (
    Landing,
    SearchingOptimizer,
    dot,
    double,
    is_finite,
    require_full_precision,
    select,
)
from mixedgrad._training.second_order.trial_points import Function, Trials


def _direction(moves: tf.Tensor, changes: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """The two-loop recursion, with each loop as one triangular solve.

    Each move is scaled so that its product with its change of gradient is 1. Unused rows are zero.
    """
    products = tf.matmul(moves, changes, transpose_b=True)
    products = tf.linalg.set_diag(products, tf.ones_like(products[0]))

    def solved(right: tf.Tensor, *, adjoint: bool) -> tf.Tensor:
        return tf.linalg.triangular_solve(products, right, lower=False, adjoint=adjoint)

    column = tf.cast(gradient, moves.dtype)[:, None]
    first = solved(moves @ column, adjoint=False)
    column -= tf.matmul(changes, first, transpose_a=True)
    column /= dot(changes[-1], changes[-1])
    column += tf.matmul(moves, solved(first - changes @ column, adjoint=True), transpose_a=True)
    return -tf.cast(column[:, 0], tf.float64)


def _scalar(name: str, value: Any) -> list[tf.Tensor]:
    loss = None if value is None or tf.nest.is_nested(value) else tf.convert_to_tensor(value)
    if loss is None or not loss.shape.is_compatible_with([]):
        found = tf.nest.map_structure(lambda each: getattr(each, "shape", each), value)
        raise ValueError(
            f"{name} needs a function that returns a scalar. Received: {found}. Sum it, or for "
            "residuals use LevenbergMarquardt."
        )
    require_full_precision(name, {loss.dtype.name})
    return [tf.reshape(loss, [])]


@keras.saving.register_keras_serializable("mixedgrad")
class LBFGS(SearchingOptimizer):
    """Limited-memory BFGS with a strong Wolfe line search, for any smooth loss on a large batch.

    It estimates the inverse Hessian from its last moves and the changes that they made to the
    gradient: Liu and Nocedal (1989). Both gradients of a pair are of the same batch.

    Examples:
        >>> x, optimizer = tf.Variable(0.0, dtype="float64"), LBFGS()
        >>> for _ in range(10):
        ...     loss = optimizer.minimize(lambda: tf.exp(x) - 2 * x, [x])
        >>> round(float(x), 6)
        0.693147

    Args:
        history: The number of moves that it remembers. Each takes two copies of the weights.
        name: As for any Keras optimizer.

    Attributes:
        step_length: The multiple of its direction that the last step moved by, or 0.
        skipped_steps: The number of steps that began with an inf or NaN.
    """

    logged = "step_length"

    def __init__(self, history: int = 100, *, name: str | None = None) -> None:
        require_count("history", history)
        super().__init__(name)
        self.history = int(history)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"history": self.history}

    def _add_state(self, variables: Sequence[Any]) -> None:
        is_double = any(tf.as_dtype(each.dtype) == tf.float64 for each in variables)
        shape = self.history, sum(math.prod(each.shape) for each in variables)
        self.step_length = self.add_variable((), dtype="float64", name="step_length")
        self._moves, self._changes = (
            self.add_variable(shape, dtype="float64" if is_double else "float32", name=name)
            for name in ("moves", "gradient_changes")
        )

    @unconverted
    def minimize(self, fn: Callable[[], Any], variables: Any) -> tf.Tensor:
        """Takes one step, and returns the loss from before it.

        Args:
            fn: Returns a scalar. It is called several times, and only the first call's writes last.
            variables: What to train, in any nested structure.
        """
        require_function(fn)
        return self._step(converted(fn), converted(fn), variables)

    def _step(self, first: Function, again: Function, variables: Any) -> tf.Tensor:
        name = type(self).__name__
        trials = Trials(
            lambda: _scalar(name, first()), lambda: _scalar(name, again()), self._checked(variables)
        )
        self._finish(trials, self._search(trials))
        return trials.outputs[0]

    def _search(self, trials: Trials) -> Landing:
        memory = read(self._moves), read(self._changes)

        def direction_for(gradient: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            direction = _direction(*memory, gradient)
            descends = is_finite(direction) & (dot(direction, gradient) < 0)  # Not on no memory.
            steepest = -gradient, tf.minimum(double(1), 1 / tf.norm(gradient))
            return select(descends, (direction, double(1)), steepest)

        first, best, direction = line_search.search(
            trials.loss_and_gradient, trials.start, direction_for, trials.epsilon
        )
        point = trials.rounded(trials.start + best.length * direction)
        pair = point - trials.start, best.gradient - first.gradient
        curvature = dot(*pair)
        added = [tf.cast(each * tf.math.rsqrt(curvature), memory[0].dtype) for each in pair]
        is_convex = is_finite(*added) & (
            curvature > trials.epsilon * tf.abs(dot(pair[0], first.gradient))
        )
        # If no point was lower, the next step goes straight downhill.
        updated = [
            select(best.length > 0, select(is_convex, tf.concat([old[1:], [new]], 0), old), 0 * old)
            for old, new in zip(memory, added, strict=True)
        ]
        state = zip(
            (self._moves, self._changes, self.step_length), (*updated, best.length), strict=True
        )
        return Landing(point, first.loss, is_finite(first.gradient), list(state))
