"""Recognizing batch, layer, group and RMS normalization among a graph's ops.

Each library, and each release of Keras, writes them differently. So the ops are not matched against
a pattern: they are run on a few numbers, and the value and the slope are compared with a norm's.
Two different formulas of these ops don't agree at an arbitrary point.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mixedgrad._dtypes import HALF
from mixedgrad._rules.broadcasting import broadcast_axes
from mixedgrad._rules.node import Node
from mixedgrad._shapes import estimated_size
from mixedgrad._tf.runtime import key_of, static_dims

# An imaginary part this small goes through the arithmetic as a tangent does.
_STEP = 1e-20
_POINT = np.array([0.71, -1.37, 2.19, 0.43]) + 1j * _STEP * np.array([1.3, 0.59, -0.83, 1.9])
_RESHAPES = frozenset({"ExpandDims", "Reshape", "Squeeze"})
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "AddV2": operator.add,
    "Identity": operator.pos,
    "Maximum": lambda x, zero: np.where(x.real > 0, x, 0),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Rsqrt": lambda x: x**-0.5,
    "Square": np.square,
    "SquaredDifference": lambda x, y: np.square(x - y),
    "Sub": operator.sub,
}


@dataclasses.dataclass(frozen=True)
class Norm:
    """`(x - mean) * inverse * scale + shift`, where `inverse` is rsqrt(variance + a constant).

    A "Norm" node's inputs are x and `inverse`, and then the others, at these positions, if present.
    """

    axes: tuple[int, ...]
    mean: int | None
    scale: int | None
    shift: int | None
    rectified: bool = False  # Whether a ReLU follows.


class _Known(NamedTuple):
    key: int
    tensor: tf.Tensor
    sample: Any


@dataclasses.dataclass(frozen=True)
class _Formula:
    """How a tensor comes from `x`, a float32 copy of a half tensor, and from parameters."""

    x: _Known
    sample: Any
    parameters: Mapping[int, _Known] = dataclasses.field(default_factory=dict)
    axes: tuple[int, ...] | None = None
    mean: _Known | None = None
    inverse: _Known | None = None
    lines_up: bool = True  # Whether its axes meet those of `x` when it is broadcast.


class Finder:
    """Follows a graph's nodes in order, and notes which of them finish a normalization."""

    def __init__(self, sources: Container[int]) -> None:
        self._sources = sources
        self._formulas: dict[int, _Formula] = {}
        self._live: set[int] = set()
        self._finished: dict[int, tuple[Node, list[bool]]] = {}

    def fused(self, node: Node, needs: Sequence[bool]) -> tuple[Node, list[bool]] | None:
        """A node that takes this one's cotangent straight to the input, the scale and the shift."""
        if node.op is None or not node.outputs:
            return None
        if node.outputs[0].dtype != tf.float32:
            return self._rectified(node)
        self._live.update(itertools.compress(node.input_keys, needs))
        with np.errstate(all="ignore"):
            formula = self._formula(node)
        if formula is None:
            return None
        if node.output_keys[0] not in self._sources:  # Nothing may bypass a source.
            self._formulas[node.output_keys[0]] = formula
        found = _as_norm(formula) if node.type in ("AddV2", "Mul") else None
        if found is None or static_dims(node.outputs[0]) != static_dims(formula.x.tensor):
            return None
        norm, inputs = found
        keys, tensors = [each.key for each in inputs], [each.tensor for each in inputs]
        wanted = [i not in (1, norm.mean) and key in self._live for i, key in enumerate(keys)]
        step = Node("Norm", keys, node.output_keys, tensors, node.outputs, attrs=(norm,)), wanted
        self._finished[node.output_keys[0]] = step
        return step

    def _rectified(self, node: Node) -> tuple[Node, list[bool]] | None:
        """The same for a ReLU of a norm's half result."""
        if node.type not in ("Cast", "Identity", "Relu") or node.outputs[0].dtype not in HALF:
            return None
        (key,) = node.input_keys
        if key not in self._finished or key in self._sources:
            return None
        if node.type != "Relu":
            self._finished[node.output_keys[0]] = self._finished[key]
            return None
        norm, wanted = self._finished[key]
        attrs = (dataclasses.replace(norm.attrs[0], rectified=True),)
        keys = norm.input_keys, node.output_keys
        return Node("Norm", *keys, norm.inputs, node.outputs, attrs=attrs), wanted

    def _behind(self, key: int, tensor: tf.Tensor) -> _Formula | None:
        if not tf.is_symbolic_tensor(tensor) or tensor.op.type != "StopGradient":
            return self._formulas.get(key)
        stopped = self._formulas.get(key_of(tensor.op.inputs[0]))
        return stopped and dataclasses.replace(stopped, sample=stopped.sample.real)

    def _formula(self, node: Node) -> _Formula | None:
        key, result = node.output_keys[0], node.outputs[0]
        if node.type == "Cast" and node.inputs[0].dtype in HALF and static_dims(result):
            return _Formula(_Known(key, result, _POINT), _POINT)
        operands = list(map(self._behind, node.input_keys, node.inputs))
        if node.type in _RESHAPES:
            return operands[0] and _reshaped(operands[0], result)
        if node.type == "Mean":
            return operands[0] and _averaged(operands[0], node)
        if node.type not in _ARITHMETIC or not any(operands):
            return None
        formula = _combined(node, operands, self._live)
        if formula is None or node.type != "Rsqrt":
            return formula
        if formula.inverse is not None or formula.parameters or np.ndim(formula.sample):
            return None
        return dataclasses.replace(formula, inverse=_Known(key, result, formula.sample))


def _reshaped(formula: _Formula, result: tf.Tensor) -> _Formula | None:
    """A statistic in another shape."""
    dims, full = static_dims(result), static_dims(formula.x.tensor) or ()
    if dims is None or formula.axes is None or formula.parameters or np.ndim(formula.sample):
        return None
    kept = tuple(1 if axis in formula.axes else dim for axis, dim in enumerate(full))
    return dataclasses.replace(formula, lines_up=(1,) * (len(full) - len(dims)) + dims == kept)


def _averaged(formula: _Formula, node: Node) -> _Formula | None:
    given, full = tf.get_static_value(node.inputs[1]), static_dims(formula.x.tensor) or ()
    if given is None or formula.parameters or not np.ndim(formula.sample):
        return None
    axes = tuple(sorted({int(axis) % len(full) for axis in given.flat}))
    if not axes or formula.axes not in (None, axes):
        return None
    sample, mean = np.mean(formula.sample), formula.mean
    if node.input_keys[0] == formula.x.key:
        mean = _Known(node.output_keys[0], node.outputs[0], sample)
    averaged = dataclasses.replace(formula, sample=sample, axes=axes, mean=mean)
    return _reshaped(averaged, node.outputs[0])


def _combined(
    node: Node, operands: Sequence[_Formula | None], live: Container[int]
) -> _Formula | None:
    # A scale may be a copy of a half tensor too, but is the smaller one.
    present = [each for each in operands if each is not None]
    x = max((each.x for each in present), key=lambda x: estimated_size(x.tensor.shape))
    own = [each for each in present if each.x is x]
    parameters = {key: known for each in own for key, known in each.parameters.items()}
    samples = []
    for key, tensor, operand in zip(node.input_keys, node.inputs, operands, strict=True):
        number = tf.get_static_value(tensor) if static_dims(tensor) == () else None
        if operand is not None and operand.x is x:
            samples.append(operand.sample)
        elif number is not None and key not in live:
            samples.append(float(number))
        elif broadcast_axes(static_dims(tensor), static_dims(x.tensor)):
            sample = np.random.default_rng(key).uniform(1, 2)
            samples.append(parameters.setdefault(key, _Known(key, tensor, sample)).sample)
        else:
            return None
    axes = {each.axes for each in own} - {None}
    inverses = {each.inverse.key: each.inverse for each in own if each.inverse}
    if len(axes) > 1 or len(inverses) > 1 or len(parameters) > 2:
        return None
    # A variance is often kept from going negative. Any other floor would change its slope.
    floored = node.type == "Maximum" and (np.ndim(samples[0]) or samples[1] != 0 or parameters)
    if floored or not all(each.lines_up for each in own):
        return None
    return _Formula(
        x,
        _ARITHMETIC[node.type](*samples),
        parameters,
        next(iter(axes), None),
        next((each.mean for each in own if each.mean), None),
        next(iter(inverses.values()), None),
    )


def _same(first: Any, second: Any) -> bool:
    parts = (np.real, lambda value: np.imag(value) / _STEP)
    return all(np.allclose(part(first), part(second), rtol=1e-9, atol=0) for part in parts)


def _as_norm(formula: _Formula) -> tuple[Norm, list[_Known]] | None:
    inverse, mean = formula.inverse, formula.mean
    if inverse is None or formula.axes is None:
        return None
    centered = _POINT - (0 if mean is None else mean.sample)
    slope = np.mean(centered**2).imag
    if not _same(inverse.sample, (inverse.sample.real**-2 + 1j * slope) ** -0.5):
        return None
    padded = [*formula.parameters.values(), None, None][:2]
    for scale, shift in itertools.permutations(padded):
        normed = centered * inverse.sample * (scale.sample if scale else 1)
        if _same(formula.sample, normed + (shift.sample if shift else 0)):
            positions = itertools.count(2)
            places = [next(positions) if each else None for each in (mean, scale, shift)]
            inputs = [each for each in (formula.x, inverse, mean, scale, shift) if each]
            return Norm(formula.axes, places[0], places[1], places[2]), inputs
    return None
