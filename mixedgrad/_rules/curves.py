"""Activations that are written as several ops, such as GELU, differentiated as one.

A *curve* is a smooth function of one half tensor's elements. On the accelerator's path its slope
comes from that tensor alone, so nothing in between is kept. Under XLA the slope is computed again
in the backward kernel. Elsewhere each op would be a pass over memory, so the slope is looked up: a
half dtype has only 65,536 values.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mixedgrad._dtypes import HALF, cast, widen
from mixedgrad._rules import scaling
from mixedgrad._rules.activations import sigmoid_slope, tanh_slope
from mixedgrad._rules.carrying import has_room
from mixedgrad._rules.declared import declared, stored
from mixedgrad._rules.node import Node
from mixedgrad._rules.op import Op
from mixedgrad._rules.scaled import Scaled, scaled_rule
from mixedgrad._rules.table import rule
from mixedgrad._rules.walker import Adjoint
from mixedgrad._tf import graphs, xla

_ROOT_PI = math.sqrt(math.pi)


def _silu_slope(x: tf.Tensor, beta: float) -> tf.Tensor:
    return tf.sigmoid(beta * x) + beta * x * sigmoid_slope(beta * x)


# An op's value, and its slope by each input. A missing slope marks an input that must be constant.
_OPS: dict[str, tuple[Callable[..., Any], ...]] = {
    "AddV2": (lambda x, y: x + y, lambda x, y: 1.0, lambda x, y: 1.0),
    "Sub": (lambda x, y: x - y, lambda x, y: 1.0, lambda x, y: -1.0),
    "Mul": (lambda x, y: x * y, lambda x, y: y, lambda x, y: x),
    "RealDiv": (lambda x, y: x / y, lambda x, y: tf.math.reciprocal(y)),
    "Pow": (lambda x, y: x**y, lambda x, y: y * x ** (y - 1) if y else 0.0),
    "Identity": (lambda x: x, lambda x: 1.0),
    "Neg": (lambda x: -x, lambda x: -1.0),
    "Square": (tf.square, lambda x: 2 * x),
    "Erf": (tf.math.erf, lambda x: 2 / _ROOT_PI * tf.exp(-x * x)),
    "Erfc": (tf.math.erfc, lambda x: -2 / _ROOT_PI * tf.exp(-x * x)),
    "Sigmoid": (tf.sigmoid, sigmoid_slope),
    "Silu": (lambda x, beta: x * tf.sigmoid(beta * x), _silu_slope),
    "Softplus": (tf.nn.softplus, tf.sigmoid),
    "Tanh": (tf.tanh, tanh_slope),
}
# Without one of these, the ops' own rules cost no more.
_COSTLY = frozenset({"Erf", "Erfc", "Sigmoid", "Silu", "Softplus", "Tanh"})
_MOST_OPS = 32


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
                return curve, None
            if curve.op_type is None:
                return wide, 1.0
            value, *partials = _OPS[curve.op_type]
            values, slopes = zip(*map(visit, curve.operands), strict=True)
            pairs = zip(partials, slopes, strict=False)
            terms = [partial(*values) * slope for partial, slope in pairs if slope is not None]
            return value(*values), sum(terms[1:], terms[0])

        wide = widen(x)
        return visit(self)[1]

    def pull_back(self, op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
        """As a declared primitive, a curve stands for its slope."""
        x = tf.identity(op.widened([cotangent]).inputs[0])
        return op.walker.vjp(lambda: [self.slope(x)], [x])[1]([cotangent])


def _number(tensor: tf.Tensor) -> float | None:
    value = tf.get_static_value(tensor) if tensor.shape.rank == 0 else None
    return None if value is None else float(value)


class Finder:
    """Follows a graph's nodes in order, and notes which results are curves of which tensor."""

    def __init__(self, sources: Container[int]) -> None:
        self._sources = sources
        self._found: dict[int, tuple[Curve, int, tf.Tensor]] = {}

    def fused(self, node: Node, needs: Sequence[bool]) -> tuple[Node, list[bool]] | None:
        """A node that takes this one's cotangent straight to the curve's input, if that pays."""
        if node.type not in _OPS or not tf.is_symbolic_tensor(node.outputs[0]):
            return None
        if node.outputs[0].dtype not in HALF or any(needs[len(_OPS[node.type]) - 1 :]):
            return None
        operands: list[Curve | float] = []
        roots = {}
        for key, tensor, needed in zip(node.input_keys, node.inputs, needs, strict=True):
            if needed:
                curve, root, start = self._found.get(key, (Curve(), key, tensor))
                roots[root] = start
                operands.append(curve)
            elif (number := _number(tensor)) is not None:
                operands.append(number)
            else:
                return None
        inner = [each for each in operands if isinstance(each, Curve)]
        length = 1 + sum(each.length for each in inner)
        if len(roots) != 1 or length > _MOST_OPS:
            return None
        costly = node.type in _COSTLY or any(each.costly for each in inner)
        curve, ((root, start),) = Curve(node.type, tuple(operands), length, costly), roots.items()
        if node.output_keys[0] not in self._sources:  # Nothing may bypass a source.
            self._found[node.output_keys[0]] = curve, root, start
        if not costly:
            return None
        return Node("Curve", [root], node.output_keys, [start], node.outputs, attrs=(curve,)), [
            True
        ]


@functools.lru_cache(maxsize=64)
def _table(curve: Curve, dtype: tf.DType, result: tf.DType) -> np.ndarray:
    with tf.init_scope():
        every_value = np.arange(2**16, dtype=np.uint16).view(dtype.as_numpy_dtype)
        return cast(curve.slope(tf.constant(every_value)), result).numpy()


def _slope(op: Op, dtype: tf.DType, after: tf.Tensor) -> tf.Tensor:
    (curve,), (x,) = op.node.attrs, op.inputs
    if xla.is_available():
        # Without the barrier, XLA computes the slope in the forward kernel and stores it.
        value = cast(curve.slope(xla.stored(x)), dtype)
    elif tf.compat.v1.executing_eagerly_outside_functions() and not graphs.will_be_vectorized():
        with tf.control_dependencies([after]):  # As in `Op.widened`.
            bits = tf.bitcast(x, tf.uint16)
        key = curve, x.dtype, dtype
        value = tf.gather(graphs.shared_constant(key, _table(*key)), tf.cast(bits, tf.int32))
    else:
        return cast(curve.slope(x), dtype)
    return declared(value, curve, [x], op.walker)


@rule("Curve")
def _curve(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    return [cotangent * _slope(op, tf.float32, cotangent)]


@scaled_rule("Curve")
def _scaled_curve(op: Op, cotangent: Scaled) -> list[Adjoint]:
    values, unit = cotangent.values, cotangent.unit
    # float16 can't hold a saturated slope, so the next product has to measure the result.
    if not has_room(op, cotangent) or (cotangent.fitted and not xla.is_available()):
        wide = widen(values) * _slope(op, tf.float32, values)
        return [Scaled(wide, unit, cotangent.kernels)]
    if not xla.is_available():
        return [cotangent.with_values(values * _slope(op, values.dtype, values))]
    slope = _slope(op, tf.float32, values)
    if cotangent.fitted:
        # With no barrier, the forward kernel finds this as it goes.
        steepest = scaling.peak(op.node.attrs[0].slope(op.inputs[0]))
        slope, unit = slope / steepest, unit * steepest
    # Left to itself, XLA would write the product in float32 for a bias's sum.
    values = stored(tf.cast(widen(values) * slope, values.dtype), op.walker)
    return [Scaled(values, unit, cotangent.kernels, cotangent.fitted)]
