"""Updating from the gradients' sum over replicas.

Keras's optimizers clip each replica's gradient before the sum, and can't accumulate under
`MirroredStrategy`. So the sum comes first, and then each replica runs the whole update, as one
device would, on its own copy of the sum and of the variables. Nothing else crosses devices.
"""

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


def summed(tensors: Sequence[Any]) -> list[Any]:
    """Each one's sum over the replicas. Small ones are joined, since each message has its delay."""
    if not (tf.distribute.has_strategy() and tensors):
        return list(tensors)
    messages, results = _messages(tensors), list(tensors)
    joined = [
        tf.concat([tf.reshape(tensors[i], [-1]) for i in own], 0) if own[1:] else tensors[own[0]]
        for own in messages
    ]
    sums = tf.distribute.get_replica_context().all_reduce("SUM", joined)
    for own, total in zip(messages, sums, strict=True):
        if not own[1:]:
            results[own[0]] = total
            continue
        pieces = tf.split(total, [tensors[i].shape.num_elements() for i in own])
        for position, piece in zip(own, pieces, strict=True):
            results[position] = tf.reshape(piece, tensors[position].shape)
    return results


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


def update_together(
    update: Callable[[Sequence[Any], tf.Tensor], _Updated],
    gradients: Sequence[Any],
    variables: Sequence[Any],
    counters: Sequence[Any],
    cause: tf.Tensor,
) -> _Updated:
    """Runs `update` once for each copy of the `variables` and of the optimizer's `counters`.

    It is given the summed gradients and the agreed `cause`, which travels with them.
    """
    if not tf.distribute.has_strategy():
        return update(gradients, cause)
    context = tf.distribute.get_replica_context()
    if context is None:
        raise ValueError(
            "Under a strategy, apply() must be called on each replica. Received: a call in "
            "cross-replica context. Call it from the function that you give to strategy.run."
        )
    present = {index: each for index, each in enumerate(gradients) if each is not None}
    # float8's scales travel as gradients, and must suit the replica with the largest values.
    scales = {i for i in present if is_overwritten(variables[i])}
    local = [_in_own_row(each, context) if i in scales else each for i, each in present.items()]
    local.append(_in_own_row(tf.cast(cause, tf.float32), context))

    def from_sums(sums: Sequence[Any]) -> _Updated:
        totals = dict(zip(present, sums, strict=False))
        totals.update({index: tf.reduce_max(totals[index], 0) for index in scales})
        with _already_merged:
            whole = [totals.get(index) for index in range(len(gradients))]
            return update(whole, _first_cause(sums[-1]))

    def once_for_all(strategy: tf.distribute.Strategy, *per_replica: Any) -> _Updated:
        sums = strategy.extended.batch_reduce_to("SUM", [(each, each) for each in per_replica])
        return from_sums([strategy.experimental_local_results(each)[0] for each in sums])

    # Some variables may be shared, as on a parameter server.
    if not all(map(distribution.has_local_copy, (*variables, *counters))):
        return context.merge_call(once_for_all, args=tuple(local))
    sums = summed(local)
    return distribution.on_own_copies(context, lambda: from_sums(sums))
