"""Activations that are written as several ops, such as GELU, differentiated as one.

A *curve* is a smooth function of one half tensor's elements. On the accelerator's path its slope
comes from that tensor alone, so nothing in between is kept. Under XLA the slope is computed again
in the backward kernel. Elsewhere each op would be a pass over memory, so the slope is looked up: a
half dtype has only 65,536 values. That is also how the shortcut is proved: a curve is fused only if
its slope is finite and modest at every one of them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mixedgrad._dtypes import HALF, cast, widen
from mixedgrad._half_kernels import scaling
from mixedgrad._half_kernels.scaled_rules import has_room
from mixedgrad._record.chains import Chains
from mixedgrad._rules import Adjoint, Node, Op, Step, entry_for, register
from mixedgrad._rules.declared import declared, stored
from mixedgrad._rules.products import guarded, guarded_both_ways, past_a_root
from mixedgrad._rules.scaled import Scaled
from mixedgrad._rules.slopes import Point
from mixedgrad._tf import graphs, op_defs, xla

_MOST_OPS = 32
# A float16 cotangent is scaled by the steepest slope in its tensor, which costs the others range.
_STEEPEST = 2.0**6


@dataclasses.dataclass(frozen=True)
class Curve:
    """An op on numbers and other curves. The curve with no op is the input itself."""

    op_type: str | None = None
    operands: tuple["Curve | float", ...] = ()
    length: int = 0
    costly: bool = False

    def slope(self, x: tf.Tensor) -> tf.Tensor:
        """In float32, by the chain rule from the input forward."""

        @functools.cache
        def visit(curve: Curve | float) -> tuple[Any, Any]:
            if isinstance(curve, float):
                return tf.constant(curve), None
            if curve.op_type is None:
                return wide, tf.ones([])
            entry = entry_for(curve.op_type)
            values, slopes = zip(*map(visit, curve.operands), strict=True)
            point = Point(values, _value(curve.op_type, values), half=True)
            pairs = zip(entry.curve.slopes, slopes, strict=False)
            terms = [_chained(own, point, inner) for own, inner in pairs if inner is not None]
            return point.result, sum(terms[1:], terms[0])

        wide = widen(x)
        return visit(self)[1]

    def pull_back(self, op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
        """As a declared primitive, a curve stands for its slope."""
        x = tf.identity(op.widened([cotangent]).inputs[0])
        return op.walker.vjp(lambda: [self.slope(x)], [x])[1]([cotangent])


def _value(op_type: str, operands: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    own = entry_for(op_type).curve.value
    return op_defs.run(op_type, operands, lambda _: None) if own is None else [own(*operands)]


def _chained(slope: Any, point: Point, inner: tf.Tensor) -> tf.Tensor:
    """As in the backward walk, a saturated outer op wins over an inner one that overflowed."""
    if not callable(slope):
        return float(slope) * inner
    factor = slope(point)
    return factor(inner) if callable(factor) else guarded(factor, inner)


def fused(
    chains: Chains[Curve],
    number_in: Callable[[tf.Tensor], float | None],
    too_steep: dict[int, int],
    step: Step,
) -> Step | None:
    """A step that takes this one's cotangent straight to the curve's input, if that pays.

    Where it joins two curves and is refused, `too_steep` gets its result's key with the input's.
    """
    node, part = step.node, entry_for(step.node.type).curve
    if part is None or not tf.is_symbolic_tensor(node.outputs[0]):
        return None
    if node.outputs[0].dtype not in HALF or any(step.needs[len(part.slopes) :]):
        return None

    def extend(given: list[Curve | None]) -> Curve | None:
        operands: Any = tuple(c or number_in(x) for c, x in zip(given, node.inputs, strict=True))
        inner = list(filter(None, given))
        length = 1 + sum(each.length for each in inner)
        costly = part.costly or any(each.costly for each in inner)
        fits = None not in operands and length <= _MOST_OPS
        return Curve(node.type, operands, length, costly) if fits else None

    link = chains.follow(step, Curve(), extend)
    if link is None or not link.function.costly:
        return None
    if not _is_gentle(link.function, link.base.dtype):
        if sum(isinstance(each, Curve) for each in link.function.operands) > 1:
            too_steep[node.output_keys[0]] = link.key
        return None
    whole = Node("Curve", [link.key], node.output_keys, [link.base], node.outputs, (link.function,))
    return Step(dataclasses.replace(whole, layer=node.layer), [True])


@functools.lru_cache(maxsize=64)
def _table(curve: Curve, dtype: tf.DType, result: tf.DType) -> np.ndarray:
    with tf.init_scope():
        every_value = np.arange(2**16, dtype=np.uint16).view(dtype.as_numpy_dtype)
        return cast(curve.slope(tf.constant(every_value)), result).numpy()


def _is_gentle(curve: Curve, dtype: tf.DType) -> bool:
    if not tf.compat.v1.executing_eagerly_outside_functions():  # No table can be computed.
        return False
    exponent_bits = 0x7C00 if dtype == tf.float16 else 0x7F80
    is_finite = np.arange(2**16) & exponent_bits != exponent_bits
    return bool(np.all(np.abs(_table(curve, dtype, tf.float32)[is_finite]) <= _STEEPEST))


def _slope(op: Op, dtype: tf.DType, after: tf.Tensor) -> tf.Tensor:
    (curve,), (x,) = op.node.attrs, op.inputs
    if xla.is_available():
        # Without the barrier, XLA computes the slope in the forward kernel and stores it.
        value = cast(curve.slope(xla.stored(x)), dtype)
    elif not graphs.will_be_vectorized():
        with tf.control_dependencies([after]):  # As in `Op.widened`.
            bits = tf.bitcast(x, tf.uint16)
        key = curve, x.dtype, dtype
        value = tf.gather(graphs.shared_constant(key, _table(*key)), tf.cast(bits, tf.int32))
    else:
        return cast(curve.slope(x), dtype)
    return declared(value, curve, [x], op.walker)


@dataclasses.dataclass(frozen=True)
class _Product:
    def pull_back(self, op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
        values, slope = op.widened([cotangent]).inputs
        return [guarded(cotangent, slope), guarded_both_ways(cotangent, values)]


def _half_product(op: Op, values: tf.Tensor, slope: tf.Tensor) -> tf.Tensor:
    """`guarded`, for which a GPU has no bfloat16 kernel."""
    if values.dtype != tf.bfloat16:
        return guarded(values, slope)
    zero = tf.zeros([], values.dtype)
    product = tf.where(tf.equal(values, zero), zero, values * slope)
    return declared(product, _Product(), [values, slope], op.walker)


def pull_back(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    slope, is_past_root = _slope(op, tf.float32, cotangent), op.walker.options.past_root
    return [guarded(past_a_root(cotangent, slope) if is_past_root else cotangent, slope)]


def pull_back_scaled(op: Op, cotangent: Scaled) -> list[Adjoint]:
    values, unit = cotangent.values, cotangent.unit
    # float16 can't hold a saturated slope, so the next product has to scale the result.
    if not has_room(op, cotangent) or (cotangent.fitted and not xla.is_available()):
        wide = guarded(widen(values), _slope(op, tf.float32, values))
        return [Scaled(wide, unit, cotangent.kernels)]
    if not xla.is_available():
        return [cotangent.with_values(_half_product(op, values, _slope(op, values.dtype, values)))]
    slope = _slope(op, tf.float32, values)
    if cotangent.fitted:
        # With no barrier, the forward kernel finds this as it goes.
        steepest = scaling.peak(op.node.attrs[0].slope(op.inputs[0]))
        slope, unit = slope / steepest, unit * steepest
    # Left to itself, XLA would write the product in float32 for a bias's sum.
    values = stored(tf.cast(guarded(widen(values), slope), values.dtype), op.walker)
    return [Scaled(values, unit, cotangent.kernels, cotangent.fitted)]


register("Curve", pullback=pull_back, scaled=pull_back_scaled)
