"""`SwapEMAWeights` for half-precision variables."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import keras

from mixedgrad._tf import keras_internals
from mixedgrad._tf.patches import held
from mixedgrad._training.optimizer.loss_scale import LossScaleOptimizer, masters_in_step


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


def _exactly(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """Keras swaps by adding and subtracting, which in bfloat16 would damage both."""

    def swap(callback: keras.callbacks.SwapEMAWeights) -> None:
        optimizer = callback.model.optimizer
        if getattr(optimizer, "master_weights", True) or not optimizer.use_ema:
            return _on_masters(original)(callback)
        inner = optimizer.inner_optimizer
        pairs = keras_internals.built_variables(inner), keras_internals.moving_averages(inner)
        for variable, average in zip(*pairs, strict=True):
            if average is not None:
                value = variable.numpy()
                variable.assign(average.numpy())
                average.assign(value)
        return None

    return swap


def swapping_masters(model: keras.Model) -> contextlib.ExitStack:
    has_averages = getattr(getattr(model, "optimizer", None), "use_ema", False)
    return held(*keras_internals.patch_average_swaps(_exactly, _on_masters) * bool(has_averages))
