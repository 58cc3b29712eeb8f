"""Updating once for all replicas, from summed gradients.

Keras's optimizers clip each replica's gradient before the sum, and can't accumulate under
`MirroredStrategy`. Running the update in cross-replica context gives one device's result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._tf import keras_internals

# Takes the summed gradients, and whether every replica found its loss and state finite.
Update = Callable[[Sequence[Any], tf.Tensor], tf.Tensor]


def _wrap_merge_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def maybe_merge_call(function: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.distribute.in_cross_replica_context():
            return function(strategy, *args, **kwargs)
        return original(function, strategy, *args, **kwargs)

    return maybe_merge_call


_already_merged = keras_internals.patch_merge_call(_wrap_merge_call)


def update_together(update: Update, gradients: Sequence[Any], healthy: tf.Tensor) -> tf.Tensor:
    """Runs `update` once. It decides after the all-reduce, so no replica waits for another."""
    if not tf.distribute.has_strategy():
        return update(gradients, healthy)
    context = tf.distribute.get_replica_context()
    if context is None:
        raise ValueError(
            "Under a strategy, apply() must be called on each replica. Received: a call in "
            "cross-replica context. Call it from the function that you give to strategy.run."
        )
    present = [index for index, gradient in enumerate(gradients) if gradient is not None]

    def merged(strategy: tf.distribute.Strategy, *per_replica: Any) -> tf.Tensor:
        sums = strategy.extended.batch_reduce_to("SUM", [(each, each) for each in per_replica])
        complaints, *totals = (strategy.experimental_local_results(each)[0] for each in sums)
        by_index = dict(zip(present, totals, strict=True))
        with _already_merged:
            return update([by_index.get(index) for index in range(len(gradients))], complaints == 0)

    local = [tf.cast(~healthy, tf.float32), *(gradients[index] for index in present)]
    return context.merge_call(merged, args=tuple(local))
