"""Each example's derivatives by its inputs, as physics-informed networks need them."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._dtypes import DIFFERENTIABLE, cast, widen
from mixedgrad._functional.arguments import require_function
from mixedgrad._shapes import as_vector, dims_of
from mixedgrad._tape import GradientTape
from mixedgrad._tf.runtime import converted, unconverted

KINDS = ("value", "jacobian", "divergence", "laplacian", "hessian")
# A Laplacian by up to this many inputs takes one backward pass for each, and never forms a Hessian.
_FEW_INPUTS = 4


def checked_kinds(kind: Any) -> tuple[str, ...]:
    kinds = tuple(kind) if isinstance(kind, tuple | list) else (kind,)
    if not kinds or any(each not in KINDS for each in kinds):
        raise ValueError(
            f"`kind` must be one of {KINDS}, or a tuple of them. Received: kind={kind!r}."
        )
    return kinds


def checked_features(features: Any) -> list[int] | None:
    if features is None:
        return None
    chosen = list(features) if isinstance(features, Sequence) else [features]
    if not chosen or not all(isinstance(index, numbers.Integral) for index in chosen):
        raise ValueError(
            f"`features` must be indices of the last input axis. Received: features={features!r}."
        )
    return [int(index) for index in chosen]


def _in_range(features: list[int] | None, x: tf.Tensor) -> list[int] | None:
    if features is None:
        return None
    width = x.shape[-1]
    if not all(-width <= index < width for index in features):
        raise ValueError(
            f"`features` must index an axis of {width}. Received: features={features!r}."
        )
    return [index % width for index in features]


def _require_one_array(x: Any) -> None:
    """A list of arrays may be a batch of examples, but a tuple is meant as several inputs."""
    if isinstance(x, tuple | Mapping) and any(
        getattr(each, "shape", ()) for each in tf.nest.flatten(x)
    ):
        raise ValueError(
            f"derivatives needs one input of shape (batch, ...). Received: a {type(x).__name__} "
            "of arrays. Concatenate them on the last axis, and choose among them with `features`."
        )


def _trace(tensor: tf.Tensor, leading: Sequence[Any], size: int) -> tf.Tensor:
    square = tf.reshape(tensor, as_vector([*leading, size, size]))
    return tf.reduce_sum(square * tf.eye(size, dtype=square.dtype), [-2, -1])


@unconverted
def derivatives(
    f: Callable[[tf.Tensor], tf.Tensor],
    x: Any,
    kind: str | Sequence[str] = "jacobian",
    *,
    features: Sequence[int] | None = None,
) -> Any:
    """Derivatives of each example's output by its own input, from one call of `f`.

    For `x` of shape (batch, d) and an output of (batch, c), the kinds and their shapes are
    "value" (batch, c), "jacobian" (batch, c, d), "divergence" (batch,), which needs c = d,
    "laplacian" (batch, c) and "hessian" (batch, c, d, d). Derivatives have `x`'s dtype.

    >>> x = tf.constant([[1.0, 2.0]])
    >>> derivatives(lambda x: tf.reduce_sum(x**3, 1), x, "laplacian").numpy()
    array([18.], dtype=float32)

    Args:
        f: A function or layer from a batch to a batch, whose examples don't interact.
        x: The batch.
        kind: One kind, or a tuple of kinds for a tuple of results.
        features: Indices of the last input axis to differentiate by, such as space without time.
    """
    require_function(f)
    _require_one_array(x)
    kinds, given = checked_kinds(kind), tf.convert_to_tensor(x)
    if (
        given.dtype not in DIFFERENTIABLE
        or (given.shape.rank or 0) < 2
        or not given.shape[1:].is_fully_defined()
    ):
        raise ValueError(
            "derivatives needs a float input of shape (batch, ...), known but for the batch size. "
            f"Received: shape {given.shape} and {given.dtype.name}."
        )
    chosen = _in_range(checked_features(features), given)
    wide = tf.identity(widen(given))  # So that the first derivative isn't rounded on the way.
    example = [*given.shape[1:-1], given.shape[-1] if chosen is None else len(chosen)]
    size = math.prod(example)

    def pick(tensor: Any) -> tf.Tensor:
        return tensor if chosen is None else tf.gather(tensor, chosen, axis=tensor.shape.rank - 1)

    results = {}
    with GradientTape(persistent=True, watch_accessed_variables=False) as outer:
        if {"laplacian", "hessian"}.intersection(kinds):
            outer.watch(wide)
        with GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(wide)
            y = tf.convert_to_tensor(converted(f)(cast(wide, given.dtype)))
        if kinds != ("value",) and not y.shape[:1].is_compatible_with(given.shape[:1]):
            raise ValueError(
                "derivatives needs one input and one output with the same first dimension. "
                f"Received: shapes {given.shape} and {y.shape}. Concatenate several inputs on "
                "the last axis, and choose among them with `features`."
            )
        if kinds != ("value",):
            results["jacobian"] = pick(inner.batch_jacobian(y, wide))
        by_parts = "laplacian" in kinds and "hessian" not in kinds and size <= _FEW_INPUTS
        if by_parts:
            parts = tf.unstack(
                tf.reshape(results["jacobian"], as_vector([*dims_of(y), size])), axis=-1
            )
    if by_parts:
        seconds = (pick(outer.batch_jacobian(part, wide, mode="reverse")) for part in parts)
        flat = (tf.reshape(second, as_vector([*dims_of(y), size])) for second in seconds)
        results["laplacian"] = tf.add_n([second[..., index] for index, second in enumerate(flat)])
    elif {"laplacian", "hessian"}.intersection(kinds):
        results["hessian"] = pick(outer.batch_jacobian(results["jacobian"], wide))
        results["laplacian"] = _trace(results["hessian"], dims_of(y), size)
    if "divergence" in kinds:
        if y.shape[1:].num_elements() != size:
            raise ValueError(
                "A divergence needs as many outputs as inputs. Received: outputs of shape "
                f"{y.shape[1:]} for inputs of {tuple(example)}. Choose the inputs with `features`."
            )
        results["divergence"] = _trace(results["jacobian"], dims_of(y)[:1], size)
    ordered = tuple(y if each == "value" else cast(results[each], given.dtype) for each in kinds)
    return ordered if isinstance(kind, tuple | list) else ordered[0]
