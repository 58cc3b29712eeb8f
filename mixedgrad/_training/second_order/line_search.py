"""A step length that meets the strong Wolfe conditions.

Nocedal and Wright (2006), "Numerical Optimization", algorithms 3.5 and 3.6, as one loop.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from mixedgrad._training.second_order.searching import dot, double, is_finite, select

_DECREASE, _CURVATURE = 1e-4, 0.9
_MOST_TRIALS = 40

Evaluate = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


class Probe(NamedTuple):
    """The loss at one length along the direction, and its derivatives."""

    length: tf.Tensor
    loss: tf.Tensor
    slope: tf.Tensor
    gradient: tf.Tensor


class _Bracket(NamedTuple):
    """`low` is the best probe so far, and a length that will do lies between it and `high`."""

    trial: tf.Tensor
    goes_on: tf.Tensor
    length: tf.Tensor  # The next to try.
    direction: tf.Tensor
    first: Probe
    low: Probe
    high: Probe


def _between(low: Probe, high: Probe) -> tf.Tensor:
    """The minimum of the cubic through both, kept off the ends. Near `low` if `high` is NaN."""
    width = high.length - low.length
    mean = low.slope + high.slope - 3 * (high.loss - low.loss) / width
    root = tf.sign(width) * tf.sqrt(mean**2 - low.slope * high.slope)
    share = 1 - (high.slope + root - mean) / (high.slope - low.slope + 2 * root)
    otherwise = tf.where(is_finite(high.loss, high.slope), double(0.5), 0.1)
    return low.length + width * tf.clip_by_value(
        select(is_finite(share), share, otherwise), 0.1, 0.9
    )


def search(
    evaluate: Evaluate,
    start: tf.Tensor,
    direction_for: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]],
    epsilon: float,
) -> tuple[Probe, Probe, tf.Tensor]:
    """The first probe, the best one, and the direction. They are one if no point is lower.

    The start is evaluated in the loop too. Another copy of the ops might round it differently, and
    then steps would go on finding decreases that aren't there.

    Args:
        evaluate: From a point to its loss and gradient.
        start: The point.
        direction_for: From its gradient to the direction, and the first length to try.
        epsilon: The loss's rounding error, as a share of it.
    """

    def turn(now: _Bracket) -> list[_Bracket]:
        is_start, length = now.trial == 0, now.length
        loss, gradient = evaluate(start + length * now.direction)
        direction, opening = tf.cond(
            is_start, lambda: direction_for(gradient), lambda: (now.direction, length)
        )
        probe = Probe(length, loss, dot(gradient, direction), gradient)
        first, low = select(is_start, (probe, probe), (now.first, now.low))
        is_lower = (loss <= first.loss + _DECREASE * length * first.slope) & (loss < low.loss)
        is_lower &= is_finite(loss, probe.slope)
        has_turned = probe.slope * (now.high.length - low.length) >= 0
        high = select(
            is_lower, select(has_turned, low, now.high), select(is_start, now.high, probe)
        )
        low = select(is_lower, probe, low)
        is_flat = is_lower & (tf.abs(probe.slope) <= -_CURVATURE * first.slope)
        # What is left to gain between the two would be lost in the loss's rounding.
        is_spent = tf.abs((high.length - low.length) * low.slope) <= epsilon * tf.abs(low.loss)
        goes_on = ~is_flat & ~is_spent & (first.slope < 0) & is_finite(first.loss, first.slope)
        length = select(tf.math.is_inf(high.length), 4 * length, _between(low, high))
        length = select(is_start, opening, length)
        goes_on &= now.trial < _MOST_TRIALS
        return [_Bracket(now.trial + 1, goes_on, length, direction, first, low, high)]

    zero, nowhere = double(0), tf.zeros_like(start)
    blank = Probe(zero, zero, zero, nowhere)
    far = blank._replace(length=double(math.inf))
    begun = _Bracket(tf.constant(0), tf.constant(True), zero, nowhere, blank, blank, far)
    (last,) = tf.while_loop(lambda now: now.goes_on, turn, [begun], parallel_iterations=1)
    return last.first, last.low, last.direction
