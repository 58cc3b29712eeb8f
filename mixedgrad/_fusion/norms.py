"""The closed form of a normalization's adjoints, for XLA.

Op by op, the backward pass shares full-size float32 terms between its kernels, and XLA writes those
to memory. Here each kernel reads only the cotangent and the half input.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import widen
from mixedgrad._half_kernels.kernel_choice import kernels_for
from mixedgrad._rules import Adjoint, Op, register
from mixedgrad._rules.broadcasting import broadcast_axes
from mixedgrad._rules.declared import stored
from mixedgrad._rules.products import guarded
from mixedgrad._rules.scaled import Bounds, Scaled, times
from mixedgrad._shapes import as_vector, dims_of, shape_of, size_of
from mixedgrad._tf import xla
from mixedgrad._tf.runtime import static_dims


@dataclasses.dataclass(frozen=True)
class _Terms:
    """What one kernel computes from, all in float32 and ready to broadcast."""

    x: tf.Tensor
    mean: tf.Tensor
    inverse: tf.Tensor
    scale: tf.Tensor
    shift: tf.Tensor
    cotangent: tf.Tensor

    def normed(self) -> tf.Tensor:
        return (self.x - self.mean) * self.inverse

    def given(self, *, rectified: bool) -> tf.Tensor:
        """The cotangent of the norm's own result."""
        if not rectified:
            return self.cotangent
        return tf.where(self.normed() * self.scale + self.shift > 0, self.cotangent, 0.0)

    def apart(self, op: Op) -> "_Terms":
        """A copy whose terms XLA can't share with another kernel's, and so won't store."""
        return dataclasses.replace(self, mean=stored(self.mean, op.walker))


def pull_back(op: Op, cotangent: tf.Tensor) -> list[Adjoint]:
    return pull_back_scaled(op, Scaled(cotangent, 1.0, kernels_for(op.node, op.walker.options)))


def _stretched_axes(parameter: tf.Tensor, x: tf.Tensor) -> list[int]:
    return broadcast_axes(static_dims(parameter), static_dims(x)) or []


def pull_back_scaled(op: Op, cotangent: Scaled) -> list[Adjoint]:
    (norm,), x = op.node.attrs, op.inputs[0]
    half, dims = x.op.inputs[0], dims_of(x)
    kept = as_vector([1 if axis in norm.axes else dim for axis, dim in enumerate(dims)])
    count = tf.cast(size_of([dims[axis] for axis in norm.axes]), tf.float32)
    terms = _Terms(
        x,
        tf.zeros(kept) if norm.mean is None else tf.reshape(op.inputs[norm.mean], kept),
        tf.reshape(op.inputs[1], kept),
        tf.ones([]) if norm.scale is None else op.inputs[norm.scale],
        tf.zeros([]) if norm.shift is None else op.inputs[norm.shift],
        widen(cotangent.values),
    )
    # As in batch norm, where the parameters' adjoints come from the same sums as the input's.
    per_channel = set(norm.axes) <= set(_stretched_axes(terms.scale, x))
    gain, weight = terms.inverse, terms.scale
    if per_channel:
        gain, weight = terms.inverse * terms.scale, 1.0
    first = terms.apart(op) if norm.rectified else terms
    second = first.apart(op) if norm.rectified else terms

    # This kernel reads the cotangent anyway, and can spare a convolution computing its maximum.
    if per_channel and half.dtype == tf.float16 and op.walker.options.rescale:
        plain_sum, normed_sum, bounds = _sums_and_bounds(op, terms, gain)
    else:
        inner, bounds = times(first.given(rectified=norm.rectified), weight), None
        plain_sum, normed_sum = (
            tf.reduce_sum(each, norm.axes, keepdims=True)
            for each in (inner, guarded(inner, first.normed()))
        )
    # Any arithmetic on the sums alone, even `guarded`'s test for zero, would get its own kernel.
    # Where a normed value isn't finite, its group's sum is either 0 or not finite either.
    normed = second.normed()
    along = normed_sum * tf.where(tf.math.is_finite(normed), normed, 0.0)
    by_x = times(second.given(rectified=norm.rectified), weight)
    by_x = guarded(by_x - (along if norm.mean is None else along + plain_sum) / count, gain)

    adjoints: list[Adjoint] = [None] * len(op.inputs)
    adjoints[0] = Scaled(by_x, cotangent.unit, cotangent.kernels, bounds=bounds)
    for index in (norm.scale, norm.shift):
        if index is None or not op.needs[index]:
            continue
        axes, is_scale = _stretched_axes(op.inputs[index], x), index == norm.scale
        if per_channel and set(norm.axes) <= set(axes):
            parts = normed_sum if is_scale else plain_sum
        else:
            third = dataclasses.replace(terms, x=widen(stored(half, op.walker)))
            parts = third.given(rectified=norm.rectified)
            parts = guarded(parts, third.normed()) if is_scale else parts
        total = times(tf.reduce_sum(parts, axes), cotangent.unit)
        adjoints[index] = tf.reshape(total, as_vector(shape_of(op.inputs[index])))
    return adjoints


def _sums_and_bounds(op: Op, terms: _Terms, gain: tf.Tensor) -> tuple[Any, Any, Bounds]:
    """XLA puts at most two sums over columns in one kernel, so these four go in pairs."""
    (norm,) = op.node.attrs
    paired = _Terms(**{name: value[..., None] for name, value in vars(terms).items()})
    paired = dataclasses.replace(paired, mean=paired.mean + tf.zeros(2)).apart(op)
    if not norm.rectified:  # Or XLA would store which cotangents are zero, for `guarded`.
        paired = dataclasses.replace(paired, cotangent=paired.cotangent * xla.stored(tf.ones(2)))
    again = paired.apart(op)
    given, same = (each.given(rectified=norm.rectified) for each in (paired, again))

    def sums(left: tf.Tensor, right: tf.Tensor) -> Sequence[tf.Tensor]:
        both = tf.reduce_sum(tf.where([True, False], left, right), norm.axes, keepdims=True)
        # XLA can't see through this. Otherwise it derives a layout for the whole cotangent from
        # that of the sums, and transposes it.
        return tf.unstack(tf.gather(both, xla.stored(tf.range(2)), axis=-1), 2, -1)

    plain_sum, normed_sum = sums(given, guarded(given, paired.normed()))
    sizes, squares = sums(tf.abs(same), tf.square(same))
    # The normed values' mean size is at most 1, and the rule makes no vector longer.
    total = sizes + tf.abs(plain_sum) + tf.abs(normed_sum)
    peak = tf.minimum(total, tf.sqrt(squares + 2.0**-100))  # The squares may have underflowed.
    peak, total = (tf.stop_gradient(tf.reduce_max(guarded(t, tf.abs(gain)))) for t in (peak, total))
    return plain_sum, normed_sum, Bounds(peak, total, norm.axes)


register("Norm", pullback=pull_back, scaled=pull_back_scaled)
