"""The guard's checks of the gradients and the update as one XLA program, in a step without XLA."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from mixedgrad._notices import warn_once
from mixedgrad._pieces import permission
from mixedgrad._pieces.calling import NotCompilableError, compiled_call
from mixedgrad._record import recorder
from mixedgrad._training.gradients import parts_of

_Result = TypeVar("_Result")


def _padded(rows: tf.IndexedSlices) -> list[tf.Tensor]:
    """To a power of two, so that few lengths are compiled. The zeros go to a row that is in use."""
    count = tf.size(rows.indices)
    powers = tf.constant([2**power for power in range(31)])
    extra = tf.reduce_min(tf.where(powers >= count, powers, tf.int32.max)) - count
    last = tf.reduce_max(tf.pad(rows.indices, [[0, 1]]))
    return [
        tf.pad(rows.values, [[0, extra], *[[0, 0]] * (rows.values.shape.rank - 1)]),
        tf.pad(rows.indices, [[0, extra]], constant_values=last),
    ]


def _tensors(gradient: Any, variable: Any, optimizer: keras.optimizers.Optimizer) -> list[Any]:
    if gradient is None:
        return []
    shape = tf.TensorShape(variable.shape)
    if not shape.is_fully_defined():
        raise NotCompilableError("a variable has no fixed shape")
    if not isinstance(gradient, tf.IndexedSlices):
        return [tf.ensure_shape(gradient, shape)]
    values = tf.ensure_shape(gradient.values, [None, *shape[1:]])
    indices = tf.ensure_shape(gradient.indices, values.shape[:1])
    if indices.shape.is_fully_defined():
        return [values, indices]
    # Keras's optimizers add up what they compute from each row. Another may take the last.
    if not all(type(each).__module__.startswith("keras.") for each in parts_of(optimizer)):
        raise NotCompilableError("the optimizer isn't Keras's, and an embedding's gradient varies")
    padded = _padded(tf.IndexedSlices(values, indices))
    return [tf.ensure_shape(padded[0], values.shape), padded[1]]


def _gradient(tensors: list[tf.Tensor], variable: Any) -> Any:
    if len(tensors) == 2:
        return tf.IndexedSlices(*tensors, tf.constant(list(variable.shape)))
    return tensors[0] if tensors else None


def run(
    update: Callable[[Sequence[Any], tf.Tensor], _Result],
    optimizer: keras.optimizers.Optimizer,
    variables: Sequence[Any],
    grads: Sequence[Any],
    cause: tf.Tensor,
) -> _Result:
    """`update(grads, cause)`, which applies `optimizer`: compiled where that is allowed."""
    # An open tape would have the call save its values for a gradient.
    if not permission.is_given() or recorder.anyone_is_recording():
        return update(grads, cause)
    try:
        given = [_tensors(*pair, optimizer) for pair in zip(grads, variables, strict=True)]

        def from_tensors(cause: tf.Tensor, *flat: tf.Tensor) -> _Result:
            parts = tf.nest.pack_sequence_as(given, flat)
            return update(list(map(_gradient, parts, variables)), cause)

        return compiled_call(from_tensors, [cause, *tf.nest.flatten(given)])
    except NotCompilableError as reason:
        warn_once(
            f"The update runs op by op, which is slower than compiled, because {reason}. "
            "compile_pieces=False doesn't try."
        )
    return update(grads, cause)
