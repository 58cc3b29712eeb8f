"""Rules for ops whose every output element depends on the matching input elements alone.

Such an op's Jacobian is diagonal, so one slope for each input gives both its pullback and its
forward rule. A zero cotangent or tangent gives zero, whatever the slope is.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mixedgrad._dtypes import HALF, cast, wide_dtype
from mixedgrad._rules.broadcasting import broadcast_axes, joint_dims, unbroadcast
from mixedgrad._rules.op import Op
from mixedgrad._rules.products import guarded, past_a_root
from mixedgrad._rules.steepness import known_value
from mixedgrad._rules.stock import no_rule_error, stock
from mixedgrad._rules.walker import Adjoint
from mixedgrad._shapes import as_vector, shape_of
from mixedgrad._tf.runtime import static_dims


@dataclasses.dataclass(frozen=True)
class Point:
    """Where a slope is taken, in float32 or wider.

    If `half`, the result was rounded, and a slope that would magnify that must use the inputs.
    """

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    half: bool
    op: Any = None

    @property
    def x(self) -> tf.Tensor:
        return self.inputs[0]

    @property
    def y(self) -> tf.Tensor:
        return self.inputs[1]

    @property
    def result(self) -> tf.Tensor:
        return self.outputs[0]

    def is_plain_number(self, tensor: tf.Tensor) -> bool:
        """Whether it is finite and not zero, and no tape could be differentiating by it."""
        if static_dims(tensor) != () or (self.op is not None and self.op.walker.is_recorded()):
            return False
        value = known_value(tensor)
        return value is not None and bool(np.isfinite(value) and value != 0)


# 1, -1 or 0; or a function of a `Point`, which returns a tensor or a function that applies it to a
# vector; or `None` where there is no derivative.
Slope = int | Callable[[Point], Any] | None


def where(mask: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """A slope of 1 or 0 that selects, so that no inf or NaN gets into a branch not taken."""
    return lambda vector: tf.where(mask, vector, tf.zeros([], vector.dtype))


def unless(mask: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda vector: tf.where(mask, tf.zeros([], vector.dtype), vector)


def borrowed(index: int = 0) -> Callable[[Point], tf.Tensor]:
    """A slope that is read from TensorFlow's rule, by giving it a cotangent of ones."""

    def slope(point: Point) -> tf.Tensor:
        view, ones = point.op.widened(), tf.ones_like(point.result)
        if len(point.inputs) > 1:  # Or the rule would sum over what was broadcast.
            view.inputs = [tf.broadcast_to(x, as_vector(shape_of(ones))) for x in point.inputs]
        found = tf.nest.flatten(stock(view, ones))[index]
        return tf.math.conj(found) if found.dtype.is_complex else found

    return slope


def point_of(op: Op, after: Sequence[Adjoint] = ()) -> Point:
    half = op.outputs[0].dtype in HALF
    view = op.widened(after) if half else op
    return Point(view.inputs, view.outputs, half, op)


def _applied(slope: Slope, point: Point, vector: tf.Tensor, *, conjugate: bool) -> tf.Tensor:
    if not callable(slope):
        return vector if slope == 1 else tf.raw_ops.Neg(x=vector)
    factor = slope(point)
    if callable(factor):
        return factor(vector)
    if factor.dtype.is_complex:
        return guarded(cast(vector, factor.dtype), tf.math.conj(factor) if conjugate else factor)
    plain = tf.is_symbolic_tensor(factor) and point.is_plain_number(factor)
    if plain:
        return vector * factor
    is_past_root = point.op is not None and point.op.walker.options.past_root
    return guarded(past_a_root(vector, factor) if is_past_root else vector, factor)


def _real_part(vector: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return cast(tf.math.real(vector), dtype) if vector.dtype.is_complex else vector


def pullback_by(
    slopes: Sequence[Slope], op: Op, cotangent: tf.Tensor, *, real_valued: bool
) -> list[Adjoint]:
    cotangent = _real_part(cotangent, cotangent.dtype) if real_valued else cotangent
    point = point_of(op, [cotangent])
    adjoints: list[Adjoint] = [None] * len(slopes)
    for index, (slope, operand) in enumerate(zip(slopes, op.inputs, strict=True)):
        if not op.needs[index]:
            continue
        if slope is None:
            raise no_rule_error(op, index)
        if slope == 0:
            adjoints[index] = tf.zeros(as_vector(shape_of(operand)), wide_dtype(operand.dtype))
            continue
        others = [*op.inputs[:index], *op.inputs[index + 1 :]]
        # A sign is cheaper to change after the sum.
        term = cotangent if slope == -1 else _applied(slope, point, cotangent, conjugate=True)
        term = unbroadcast(term, operand, *others) if others else term
        adjoints[index] = tf.raw_ops.Neg(x=term) if slope == -1 else term
    return adjoints


def forward_by(
    slopes: Sequence[Slope], op: Op, *tangents: tf.Tensor | None, real_valued: bool
) -> tf.Tensor | None:
    point, terms, moved = point_of(op), [], []
    for index, (slope, tangent) in enumerate(zip(slopes, tangents, strict=True)):
        if tangent is not None and slope is None:
            raise no_rule_error(op, index)
        if tangent is not None and slope != 0:
            terms.append(_applied(slope, point, tangent, conjugate=False))
            moved.append(op.inputs[index])
    if not terms:
        return None
    total = functools.reduce(tf.add, terms)
    total = _real_part(total, op.outputs[0].dtype) if real_valued else total
    still = [x for x in op.inputs if not any(x is each for each in moved)]
    if still and broadcast_axes(joint_dims(*moved), joint_dims(*still)) != []:
        return tf.broadcast_to(total, as_vector(shape_of(op.outputs[0])))
    return total


@dataclasses.dataclass(frozen=True)
class CurvePart:
    """The slopes by the inputs that may vary in a curve, and whether fusing the op pays."""

    slopes: Sequence[Slope]
    costly: bool
    value: Callable[..., tf.Tensor] | None = None  # If TensorFlow has no op of this type.
