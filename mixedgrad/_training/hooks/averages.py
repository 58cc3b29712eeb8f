"""`SwapEMAWeights` for half-precision variables, and for sharded averages."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._tf import keras_internals
from mixedgrad._tf.patches import held
from mixedgrad._training.optimizer.loss_scale import (
    LossScaleOptimizer,
    is_sharded,
    masters_in_step,
    with_each_share,
)


def _on_masters(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """The moving averages are those of the master weights."""

    def method(callback: keras.callbacks.SwapEMAWeights) -> None:
        optimizer = callback.model.optimizer
        if not isinstance(optimizer, LossScaleOptimizer):
            return original(callback)
        # Older versions take the variables from the model, and newer ones from the inner optimizer.
        updated = keras_internals.built_variables(optimizer.inner_optimizer)
        model = types.SimpleNamespace(optimizer=optimizer, trainable_variables=updated)
        with masters_in_step(optimizer), keras_internals.shadowed(callback, "_model", model):
            return original(callback)

    return method


def _swap(weight: keras.Variable, average: keras.Variable) -> None:
    first, second = map(tf.convert_to_tensor, (weight, average))
    weight.assign(second)
    average.assign(first)


def _keep_as_average(weight: keras.Variable, average: keras.Variable) -> None:
    average.assign(weight)


def _finalizing(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def finalize(callback: keras.callbacks.SwapEMAWeights) -> None:
        optimizer = callback.model.optimizer
        if is_sharded(optimizer):
            return with_each_share(optimizer, _keep_as_average)
        return _on_masters(original)(callback)

    return finalize


def _exactly(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """Keras swaps by adding and subtracting, which in bfloat16 would damage both."""

    def swap(callback: keras.callbacks.SwapEMAWeights) -> None:
        optimizer = callback.model.optimizer
        if is_sharded(optimizer) and optimizer.use_ema:
            return with_each_share(optimizer, _swap)
        if getattr(optimizer, "master_weights", True) or not optimizer.use_ema:
            return _on_masters(original)(callback)
        inner = optimizer.inner_optimizer
        pairs = keras_internals.built_variables(inner), keras_internals.moving_averages(inner)
        for variable, average in zip(*pairs, strict=True):
            if average is not None:
                _swap(variable, average)
        return None

    return swap


def swapping_masters(model: keras.Model) -> contextlib.ExitStack:
    has_averages = getattr(getattr(model, "optimizer", None), "use_ema", False)
    return held(*keras_internals.patch_average_swaps(_exactly, _finalizing) * bool(has_averages))
