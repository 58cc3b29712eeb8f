"""`tf.custom_gradient`, and the things that TensorFlow builds from it."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import HALF, cast, widen
from mixedgrad._rules.kernels import kernels_for
from mixedgrad._rules.op import Op
from mixedgrad._rules.registry import Saves, Takes, rule
from mixedgrad._rules.scaled import Scaled
from mixedgrad._rules.walker import Adjoint, NoForwardModeError
from mixedgrad._rules.zeros import value_dtype, zero_adjoint
from mixedgrad._shapes import as_vector, shape_of
from mixedgrad._tf import composites, runtime

_CLOSURE: dict[str, Any] = {"takes": Takes.AS_GIVEN, "saves": Saves.SHAPES, "opaque": True}


@rule("CustomGradient", **_CLOSURE)
def _opaque(op: Op, *cotangents: Adjoint) -> list[Adjoint]:
    """The user's rule need not be linear, so it gets true cotangents in the outputs' own dtypes."""
    if op.walker.options.linear_only:
        raise NoForwardModeError("a tf.custom_gradient, which need not be linear, lies on the path")
    given = [
        cast(
            zero_adjoint(output, op.walker.options) if cotangent is None else cotangent,
            value_dtype(output),
        )
        if cotangent is not None or output.dtype != tf.resource
        else None
        for cotangent, output in zip(cotangents, op.outputs, strict=True)
    ]
    adjoints = op.node.backward(*map(_integer_zeros, given, op.outputs))
    adjoints = list(adjoints) if isinstance(adjoints, list | tuple) else [adjoints]
    if len(adjoints) != len(op.inputs):
        raise ValueError(
            "A custom gradient must return one gradient (or None) for each argument. Received: "
            f"{len(adjoints)} gradients for {len(op.inputs)} tensors."
        )
    kernels = kernels_for(op.node, op.walker.options)
    return [_as_adjoint(*pair, kernels) for pair in zip(adjoints, op.inputs, strict=True)]


def _integer_zeros(cotangent: Adjoint, output: Any) -> Adjoint:
    """Like the stock tape, gives the rule zeros for an integer output."""
    if cotangent is None and output.dtype.is_integer and output.shape.is_fully_defined():
        return tf.zeros(output.shape, output.dtype)
    return cotangent


def _as_adjoint(result: Any, value: Any, kernels: str) -> Adjoint:
    if isinstance(result, tf.Tensor) and result.dtype in HALF and kernels != "float32":
        return Scaled(result, 1.0, kernels)  # A half kernel can take it as it is.
    if isinstance(result, tf.IndexedSlices) and result.dense_shape is None:
        return tf.IndexedSlices(result.values, result.indices, as_vector(shape_of(value)))
    if result is None or isinstance(result, tf.Tensor | tf.IndexedSlices):
        return result
    return tf.convert_to_tensor(result, dtype_hint=value_dtype(value))


def _copy(value: Any) -> Any:
    return tf.identity(value) if isinstance(value, tf.Tensor | tf.RaggedTensor) else value


@rule("Recompute", **_CLOSURE)
def _recompute(op: Op, *cotangents: Adjoint) -> Sequence[Adjoint]:
    """Runs the function again on our tape, which an outer tape can record like anything else."""
    call = composites.recomputed_call(op.node.backward)
    arguments = tf.nest.map_structure(_copy, _after(call.args, cotangents))
    sources = [*runtime.gradient_components(tf.nest.flatten(arguments)), *call.variables]

    def again() -> list[Any]:
        result = call.function(*arguments, **call.kwargs)
        return runtime.gradient_components(tf.nest.flatten(result))

    _, pullback = op.walker.vjp(again, sources)
    return pullback(cotangents)


def _after(arguments: Any, cotangents: Sequence[Adjoint]) -> Any:
    """Makes the arguments depend on a cotangent's data, without changing them.

    A compiler would otherwise merge the second run with the first, and save no memory.
    """
    given = next((each for each in cotangents if isinstance(each, tf.Tensor)), None)
    if tf.executing_eagerly() or given is None or not given.dtype.is_floating:
        return arguments
    first = tf.stop_gradient(widen(tf.reshape(given, [-1])[:1]))
    zero = tf.minimum(tf.reduce_sum(tf.cast(tf.math.is_nan(first), tf.float32)), 0.0)
    return tf.nest.map_structure(
        lambda value: value + tf.cast(zero, value.dtype) if value.dtype.is_floating else value,
        arguments,
    )
