"""`jit_compile=True` under a strategy with several replicas, which Keras itself declines.

A compiled function can't wait for the other replicas. So each replica compiles Keras's
`train_step` without the update, and applies the gradients afterwards.
"""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._notices import warn_once
from mixedgrad._tape import tape_options
from mixedgrad._tf import keras_internals
from mixedgrad._training.optimizer import wrapping


def is_possible(model: keras.Model) -> bool:
    """A step of the user's own may depend on its update having happened."""
    strategy = model.distribute_strategy
    return (
        strategy.num_replicas_in_sync > 1
        and not isinstance(strategy, tf.distribute.TPUStrategy)
        and wrapping.has_standard_step(model)
        and keras_internals.supports_jit(model)
    )


def train_step(model: keras.Model, data: Any) -> Any:
    optimizer = model.optimizer
    variables: list[Any] = []

    def passes(data: Any) -> tuple[Any, list[Any]]:
        gradients: list[Any] = []

        def keep(pairs: Iterable[tuple[Any, Any]]) -> None:
            gradients[:], variables[:] = zip(*pairs, strict=True)

        with keras_internals.shadowed(optimizer, "apply_gradients", keep):
            return tape_options.planned(lambda: (model.train_step(data), gradients))

    try:
        logs, gradients = tf.function(passes, jit_compile=True, autograph=False)(data)
    except RuntimeError as error:
        if "merge_call" not in str(error):
            raise
        warn_once(
            "This model's forward pass waits for the other replicas, as synchronized batch norm "
            "does, so it trains without XLA."
        )
        return model.train_step(data)
    if variables:
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
    return logs
