"""Elementwise exponentials, trigonometry and special functions."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mixedgrad._ops.elementwise import elementwise
from mixedgrad._rules import Saves, steepness
from mixedgrad._rules.slopes import Point, borrowed
from mixedgrad._taylor import expansions
from mixedgrad._taylor.series_rules import expanded

_LOGARITHM = "Keep the argument above 0 with an epsilon, or work with logits (from_logits=True)."
_GAUSSIAN = 2 / math.sqrt(math.pi)


def _exponential(p: Point) -> tf.Tensor:
    return tf.exp(p.x) if p.half else p.result


def _with_series(
    op_type: str, slope: Callable[[Point], Any], series: Callable[[Point, Any], Any], **fields: Any
) -> None:
    """`series` gives the Taylor coefficients from the point and the slope there."""
    elementwise(op_type, slope, taylor=expanded(lambda p: series(p, slope(p))), **fields)


_with_series(
    "Exp",
    _exponential,
    lambda _, slope: expansions.periodic(slope),
    saves=Saves.OUTPUTS,
    saves_in_half=Saves.INPUTS,
    steep=steepness.always,
    remedy="Subtract the maximum first, or use softmax, softplus or reduce_logsumexp.",
)
_with_series(
    "Expm1",
    lambda p: tf.exp(p.x),
    lambda _, slope: expansions.periodic(slope),
    steep=steepness.always,
)
_LOG: dict[str, Any] = {
    "series": lambda _, slope: expansions.logarithm(slope),
    "remedy": _LOGARITHM,
}
_with_series("Log", lambda p: tf.math.reciprocal(p.x), **_LOG, steep=steepness.at_zero)
_with_series("Log1p", lambda p: 1 / (1 + p.x), **_LOG, steep=steepness.always)
_with_series("Sin", lambda p: tf.cos(p.x), lambda p, slope: expansions.wave(tf.sin(p.x), slope))
_with_series("Cos", lambda p: -tf.sin(p.x), lambda p, slope: expansions.wave(tf.cos(p.x), slope))
_with_series(
    "Atan",
    lambda p: 1 / (1 + tf.square(p.x)),
    lambda p, slope: expansions.integrated(slope, expansions.lorentzian(p.x, slope)),
)
elementwise(
    "Atan2",
    lambda p: p.y / (tf.square(p.x) + tf.square(p.y)),
    lambda p: -p.x / (tf.square(p.x) + tf.square(p.y)),
    steep=steepness.always,
)
_BELL: dict[str, Any] = {
    "series": lambda p, slope: expansions.integrated(slope, expansions.gaussian(p.x, slope)),
    "curve_inputs": 1,
    "costly": True,
}
_with_series("Erf", lambda p: _GAUSSIAN * tf.exp(-tf.square(p.x)), **_BELL)
_with_series("Erfc", lambda p: -_GAUSSIAN * tf.exp(-tf.square(p.x)), **_BELL)

_BORROWED: dict[str, Any] = {"saves": Saves.EVERYTHING, "steep": steepness.always}
elementwise("Asinh", borrowed(), saves=Saves.EVERYTHING)
_with_series(
    "Tan",
    borrowed(),
    lambda p, slope: expansions.riccati(slope, 2 * tf.tan(p.x), 1),
    saves=Saves.EVERYTHING,
)
_with_series(
    "Cosh", borrowed(), lambda p, slope: expansions.periodic(slope, tf.cosh(p.x)), **_BORROWED
)
_with_series(
    "Sinh", borrowed(), lambda p, slope: expansions.periodic(slope, tf.sinh(p.x)), **_BORROWED
)
elementwise(
    "Acos Asin Atanh", borrowed(), **_BORROWED, remedy="Clip the argument to just inside (-1, 1)."
)
elementwise(
    """Acosh Dawsn Digamma Erfinv Expint FresnelCos FresnelSin Lgamma Ndtri
    BesselI0 BesselI0e BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e
    BesselY0 BesselY1""",
    borrowed(),
    **_BORROWED,
)


def _spence(p: Point) -> tf.Tensor:
    """log(x) / (1 - x), as a series near 1: a constant there would have no slope."""
    u = p.x - 1
    series = -1 + u * (1 / 2 - u * (1 / 3 - u * (1 / 4 - u / 5)))
    return tf.where(tf.abs(u) < 1e-3, series, tf.math.log(p.x) / -u)


def _bessel_i1(p: Point) -> tf.Tensor:
    """The same near 0, where TensorFlow 2.19 has a slope of 1 for 1/2."""
    square = tf.square(p.x)
    series = 1 / 2 + square * (3 / 16 + square * 5 / 384)
    return tf.where(square < 1e-6, series, tf.math.bessel_i0(p.x) - p.result / p.x)


elementwise("BesselI1", _bessel_i1, **_BORROWED)
elementwise("Spence", _spence, steep=steepness.always)
elementwise("Igamma Igammac", borrowed(0), borrowed(1), **_BORROWED)
elementwise("Polygamma Zeta", None, borrowed(1), **_BORROWED)
# Its kernel broadcasts only scalars, so rows can't share an operand.
elementwise("Betainc", None, None, borrowed(2), **_BORROWED, batching=None)
