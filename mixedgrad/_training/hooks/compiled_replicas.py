"""`jit_compile=True` under a strategy with several replicas, which Keras itself declines.

A compiled function can't wait for the other replicas. So each replica compiles Keras's
`train_step` without the update. The gradients are then summed, and the update is compiled apart.
"""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._notices import warn_once
from mixedgrad._pieces import permission
from mixedgrad._tape import tape_options
from mixedgrad._tf import distribution, graphs, keras_internals
from mixedgrad._training.joining import joined_step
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


def _compiled(passes: Callable[[Any], Any], data: Any) -> Any:
    planned = tf.function(
        lambda data: tape_options.planned(lambda: passes(data)), jit_compile=True, autograph=False
    )
    try:
        with distribution.refusing_to_wait():
            return planned(data)
    except distribution.WaitsForReplicasError:
        warn_once(
            "This model's forward pass waits for the other replicas, as synchronized batch norm "
            "does, so it trains without XLA."
        )
    return passes(data)


def _with_a_loss_of_ones_own(model: keras.Model, data: Any) -> Any:
    variables: list[Any] = []

    def passes(data: Any) -> tuple[Any, list[Any]]:
        gradients: list[Any] = []

        def keep(pairs: Iterable[tuple[Any, Any]]) -> None:
            gradients[:], variables[:] = zip(*pairs, strict=True)

        if not graphs.under_xla():  # Replicas wait for each other in there, and need no stand-in.
            return model.train_step(data), []
        with keras_internals.shadowed(model.optimizer, "apply_gradients", keep):
            return model.train_step(data), gradients

    logs, gradients = _compiled(passes, data)
    if variables:
        model.optimizer.apply_gradients(zip(gradients, variables, strict=True))
    return logs


def train_step(model: keras.Model, data: Any) -> Any:
    wanted = tape_options.in_force().get("compile_pieces", True)
    with permission.beside_compiled_passes(wanted=wanted):
        if joined_step.is_for_training(model):
            return joined_step.train_step(model, data, _compiled)
        return _with_a_loss_of_ones_own(model, data)
