"""`SwapEMAWeights` for half-precision variables, whose moving averages are their masters'."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras

from mixedgrad._tf import keras_internals
from mixedgrad._training.optimizer import LossScaleOptimizer, masters_in_step


def _on_masters(original: Callable[[Any], None]) -> Callable[[Any], None]:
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


@contextlib.contextmanager
def swapping_masters() -> Iterator[None]:
    swap, finalize = keras_internals.patch_average_swaps(_on_masters)
    with swap, finalize:
        yield
