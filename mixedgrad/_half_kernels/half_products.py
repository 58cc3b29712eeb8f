"""The adjoints of a product or a convolution, from half kernels."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import cast, widen
from mixedgrad._half_kernels import scaling
from mixedgrad._half_kernels.kernel_choice import emulated, kernels_for
from mixedgrad._rules import Adjoint, Op
from mixedgrad._rules.broadcasting import unbroadcast
from mixedgrad._rules.declared import declared
from mixedgrad._rules.forms import Einsum, Form, Operands, Reading
from mixedgrad._rules.scaled import Scaled
from mixedgrad._shapes import as_vector, dims_of, estimated_size, size_of
from mixedgrad._tf import graphs, xla

# With this many terms in a sum, scaling only the cotangent down would cost it digits.
_VERY_LONG_SUM = 2**20


@dataclasses.dataclass(frozen=True)
class _Face:
    """The derivative of a kernel that is emulated, or whose result is left in float32."""

    form: Form
    slot: int

    def pull_back(self, op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
        inputs = {slot: index for index, slot in enumerate(sorted({0, 1, 2} - {self.slot}))}
        reading = Reading(self.form, self.slot, inputs)
        kernels = kernels_for(op.node, op.walker.options)
        if kernels != "float32":
            return pull_back(op, reading, Scaled(cotangent, 1.0, kernels))
        return reading.adjoints(op.widened([cotangent]), cotangent)


@dataclasses.dataclass(frozen=True)
class _Contraction:
    """One op's three tensors by slot. `slot` is the result's, where the cotangent goes."""

    op: Op
    form: Form
    slot: int
    tensors: Mapping[int, Any]

    def other(self, slot: int) -> int:
        return 3 - self.slot - slot

    def size(self, slot: int) -> int:
        return estimated_size(self.tensors[slot].shape)

    def stays_unrounded(self, slot: int, cotangent: Scaled, *, rescale: bool) -> bool:
        """Whether a float32 result pays, or is needed. It needs no bound, but twice the bytes."""
        if not isinstance(self.form, Einsum):
            return self.form.sums_in_half(slot) and not graphs.under_xla()
        if not xla.is_available():
            return False
        if _is_cast_weight(self.tensors[slot]):
            return True
        # What a custom gradient gave is used as it is: XLA looks for float8's casts there.
        untouched = cotangent.values.dtype == tf.float16 and not cotangent.fitted
        largest = max(self.size(self.slot), self.size(self.other(slot)))
        return rescale and (untouched or self.size(slot) < largest)

    def sum_for(self, slot: int) -> scaling.Sum:
        axes = self.form.term_axes(slot)
        expected = estimated_size([self.tensors[each].shape[axis] for each, axis in axes])
        terms = size_of([dims_of(self.tensors[each])[axis] for each, axis in axes])
        return scaling.Sum(
            self.tensors[self.other(slot)],
            tf.cast(tf.maximum(terms, 1), tf.float32) if tf.is_tensor(terms) else max(terms, 1.0),
            self.form.summed_axes(slot, self.slot) if expected > scaling.LONG_SUM else None,
            scales_other=not xla.is_available()
            or expected >= _VERY_LONG_SUM
            or (
                not isinstance(self.form, Einsum)
                and 4 * self.size(self.other(slot)) < self.size(self.slot)
            ),
        )

    def face(self, slot: int, cotangent: Scaled, other: tf.Tensor, *, wide: bool) -> tf.Tensor:
        operands: Operands = dict(
            sorted({self.slot: cotangent.values, self.other(slot): other}.items())
        )

        def kernel(*tensors: tf.Tensor) -> tf.Tensor:
            given = dict(zip(operands, tensors, strict=True))
            return self.form.face(slot, given, self.tensors[slot])

        tensors = list(operands.values())
        if wide and not isinstance(self.form, Einsum):
            return kernel(*map(widen, tensors))
        if wide:
            assert isinstance(self.form, Einsum)
            if cotangent.kernels == "emulated":
                operands = {each: xla.stored(tensor) for each, tensor in operands.items()}
            value = self.form.face(slot, operands, self.tensors[slot], wide=True)
        elif cotangent.kernels == "emulated":
            value = emulated(kernel, tensors)
        else:
            return kernel(*tensors)
        if not tf.executing_eagerly():
            value.set_shape(self.tensors[slot].shape)
        return declared(value, _Face(self.form, slot), tensors, self.op.walker)


def _is_cast_weight(tensor: tf.Tensor) -> bool:
    """Whether it is a float32 variable's half copy, whose adjoint will be widened in any case."""
    moves, seen = ("Cast", "ExpandDims", "Identity", "Reshape", "Transpose"), set()
    while tf.is_symbolic_tensor(tensor) and tensor.op.type in moves:
        seen.add(tensor.op.type)
        tensor = tensor.op.inputs[0]
    return "Cast" in seen and tf.is_symbolic_tensor(tensor) and tensor.op.type == "ReadVariableOp"


def _stretched(op: Op, reading: Reading, slot: int, cotangent: Scaled) -> tf.Tensor:
    tensor = op.inputs[reading.inputs[slot]]
    axes = {axis: result for (each, axis), result in reading.stretched.items() if each == slot}
    if not axes:
        return tensor
    full = tf.shape(cotangent.values)
    dims = [full[axes[axis]] if axis in axes else dim for axis, dim in enumerate(dims_of(tensor))]
    return tf.broadcast_to(tensor, as_vector(dims))


def pull_back(op: Op, reading: Reading, cotangent: Scaled) -> list[Adjoint]:
    """Rounds the cotangent once, for both kernels."""
    tensors = {slot: _stretched(op, reading, slot, cotangent) for slot in reading.inputs}
    dtype = next(iter(tensors.values())).dtype
    if cotangent.values.dtype not in (dtype, tf.float32):
        cotangent = dataclasses.replace(cotangent, values=widen(cotangent.values), fitted=False)
    contraction = _Contraction(
        op, reading.form, reading.slot, tensors | {reading.slot: cotangent.values}
    )
    rescale = dtype == tf.float16 and op.walker.options.rescale
    wanted = [slot for slot, index in reading.inputs.items() if op.needs[index]]
    wide = [s for s in wanted if contraction.stays_unrounded(s, cotangent, rescale=rescale)]
    scaled: dict[int, tuple[tf.Tensor, Any]] = {}
    if rescale:
        rounded = [slot for slot in wanted if slot not in wide]
        sums = list(map(contraction.sum_for, rounded))
        bias_axes = reading.form.summed_axes(1, 2) if reading.slot == 2 else None
        cotangent, others = scaling.fit(cotangent, sums, bias_axes)
        scaled = dict(zip(rounded, others, strict=True))
    else:
        cotangent = dataclasses.replace(cotangent, values=cast(cotangent.values, dtype))
    adjoints: list[Adjoint] = [None] * len(op.inputs)
    for slot in wanted:
        other, unit = scaled.get(slot, (tensors[contraction.other(slot)], cotangent.unit))
        values = contraction.face(slot, cotangent, other, wide=slot in wide)
        adjoint = Scaled(values, unit, cotangent.kernels, fitted=slot in scaled)
        index = reading.inputs[slot]
        given = op.inputs[index]
        stretched = tensors[slot] is not given
        adjoints[index] = unbroadcast(adjoint.wide, given, values) if stretched else adjoint
    return adjoints
