"""Updating from the gradients' sum over replicas.

Keras's optimizers clip each replica's gradient before the sum, and can't accumulate under
`MirroredStrategy`. So the sum comes first, and then each replica runs the whole update, as one
device would, on its own copy of the sum and of the variables. Nothing else crosses devices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from mixedgrad._tf import distribution
from mixedgrad._training.gradients import is_overwritten

_Updated = TypeVar("_Updated")
_MESSAGE_BYTES = 2**26


def _wrap_merge_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def maybe_merge_call(function: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.distribute.in_cross_replica_context():
            return function(strategy, *args, **kwargs)
        return original(function, strategy, *args, **kwargs)

    return maybe_merge_call


_already_merged = distribution.patch_merge_call(_wrap_merge_call)


def count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _messages(tensors: Sequence[Any]) -> list[list[int]]:
    """The positions of the tensors that travel together."""
    messages: list[list[int]] = []
    open_ones: dict[tf.DType, tuple[list[int], int]] = {}
    for position, each in enumerate(tensors):
        elements = each.shape.num_elements() if isinstance(each, tf.Tensor) else None
        if elements is None or (size := elements * each.dtype.size) > _MESSAGE_BYTES // 4:
            messages.append([position])
            continue
        message, filled = open_ones.get(each.dtype, ([], 0))
        if not message or filled + size > _MESSAGE_BYTES:
            message, filled = [], 0
            messages.append(message)
        message.append(position)
        open_ones[each.dtype] = message, filled + size
    return messages


def _in_messages(tensors: Sequence[Any], send: Callable[[list[Any]], Sequence[Any]]) -> list[Any]:
    """Small tensors are joined, since each message has its delay. `send` may add leading axes."""
    messages, results = _messages(tensors), list(tensors)
    joined = [
        tf.concat([tf.reshape(tensors[i], [-1]) for i in own], 0) if own[1:] else tensors[own[0]]
        for own in messages
    ]
    for own, received in zip(messages, send(joined), strict=True):
        if not own[1:]:
            results[own[0]] = received
            continue
        pieces = tf.split(received, [tensors[i].shape.num_elements() for i in own], -1)
        for position, piece in zip(own, pieces, strict=True):
            results[position] = tf.reshape(piece, piece.shape[:-1] + tensors[position].shape)
    return results


def summed(tensors: Sequence[Any]) -> list[Any]:
    """Each one's sum over the replicas."""
    if not (tf.distribute.has_strategy() and tensors):
        return list(tensors)
    context = tf.distribute.get_replica_context()
    return _in_messages(tensors, functools.partial(context.all_reduce, "SUM"))


def gathered(vectors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """For each, a matrix with every replica's as a row."""

    def rows(vector: tf.Tensor) -> tf.Tensor:
        shape = [count(), vector.shape[0]]
        if not vector.shape[0]:
            return tf.zeros(shape, vector.dtype)
        # TensorFlow can't gather bfloat16, but its bits can travel as float16.
        bits = tf.bitcast(vector, tf.float16) if vector.dtype == tf.bfloat16 else vector
        received = tf.distribute.get_replica_context().all_gather(bits, 0)
        return tf.reshape(tf.bitcast(received, vector.dtype), shape)

    return _in_messages(vectors, lambda messages: list(map(rows, messages)))


def _in_own_row(value: tf.Tensor, context: tf.distribute.ReplicaContext) -> tf.Tensor:
    """A row for each replica, the others' zero. Their sum holds every replica's value."""
    replicas, own = range(context.num_replicas_in_sync), context.replica_id_in_sync_group
    return tf.stack([tf.where(tf.equal(own, i), value, tf.zeros_like(value)) for i in replicas])


def _first_cause(rows: tf.Tensor) -> tf.Tensor:
    """The lowest code other than 0, which means healthy. So a bad loss comes before its effects."""
    return tf.cast(tf.reduce_min(tf.where(rows > 0, rows, tf.reduce_max(rows))), tf.int64)


def agreed_cause(cause: tf.Tensor) -> tf.Tensor:
    """One replica's reason to skip, if any has one."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return cause
    return _first_cause(context.all_reduce("SUM", _in_own_row(tf.cast(cause, "float32"), context)))


def _context() -> tf.distribute.ReplicaContext:
    context = tf.distribute.get_replica_context()
    if context is None:
        raise ValueError(
            "Under a strategy, apply() must be called on each replica. Received: a call in "
            "cross-replica context. Call it from the function that you give to strategy.run."
        )
    return context


def agreed(
    gradients: Sequence[Any],
    variables: Sequence[Any],
    cause: tf.Tensor,
    total: Callable[[list[Any]], Sequence[Any]] = summed,
) -> tuple[list[Any], tf.Tensor]:
    """The summed gradients, and the agreed `cause`, which travels with them."""
    context = _context()
    present = {index: each for index, each in enumerate(gradients) if each is not None}
    # float8's scales travel as gradients, and must suit the replica with the largest values.
    scales = {i for i in present if is_overwritten(variables[i])}
    local = [_in_own_row(each, context) if i in scales else each for i, each in present.items()]
    *sums, causes = total([*local, _in_own_row(tf.cast(cause, tf.float32), context)])
    totals = dict(zip(present, sums, strict=True))
    totals.update({index: tf.reduce_max(totals[index], 0) for index in scales})
    return [totals.get(index) for index in range(len(gradients))], _first_cause(causes)


def on_own_copies(update: Callable[[], _Updated]) -> _Updated:
    def merged() -> _Updated:
        with _already_merged:
            return update()

    return distribution.on_own_copies(_context(), merged)


def _summed_on_one_device(tensors: list[Any]) -> Sequence[Any]:
    def total(strategy: tf.distribute.Strategy, *per_replica: Any) -> list[Any]:
        sums = strategy.extended.batch_reduce_to("SUM", [(each, each) for each in per_replica])
        return [strategy.experimental_local_results(each)[0] for each in sums]

    return _context().merge_call(total, args=tuple(tensors))


def update_together(
    update: Callable[[Sequence[Any], tf.Tensor], _Updated],
    gradients: Sequence[Any],
    variables: Sequence[Any],
    counters: Sequence[Any],
    cause: tf.Tensor,
) -> _Updated:
    """Runs `update` once for each copy of the `variables` and of the optimizer's `counters`.

    It is given the summed gradients and the agreed `cause`.
    """
    if not tf.distribute.has_strategy():
        return update(gradients, cause)
    if all(map(distribution.has_local_copy, (*variables, *counters))):
        sums, cause = agreed(gradients, variables, cause)
        return on_own_copies(lambda: update(sums, cause))

    # Some variables are shared, as on a parameter server.
    def once_for_all(strategy: tf.distribute.Strategy, *per_replica: Any) -> _Updated:
        first = tf.nest.map_structure(
            lambda each: strategy.experimental_local_results(each)[0], per_replica
        )
        with _already_merged:
            return update(*first)

    given = agreed(gradients, variables, cause, _summed_on_one_device)
    return _context().merge_call(once_for_all, args=given)
