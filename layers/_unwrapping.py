"""`without_penalties`."""

from typing import Any

import keras

from mixedgrad._tf import keras_internals

from ._penalty import Penalty


def _holds_penalty(value: Any) -> bool:
    return isinstance(value, keras.Layer) and any(
        isinstance(layer, Penalty) for layer in keras_internals.all_layers(value)
    )


def without_penalties(model: keras.Layer) -> keras.Layer:
    """The same model, sharing its weights, without the penalty wrappers.

    Stock Keras can load it without mixedgrad. The model that was given is not changed, and one
    that holds no penalty is returned as it is.
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"without_penalties needs a Keras model. Received: {model!r:.200}.")
    stripped: dict[int, keras.Layer] = {}

    def strip(layer: Any) -> Any:
        if not _holds_penalty(layer):
            return layer
        if id(layer) not in stripped:
            stripped[id(layer)] = rebuilt(layer)
        return stripped[id(layer)]

    def rebuilt(layer: keras.Layer) -> keras.Layer:
        if isinstance(layer, Penalty):
            return strip(layer.layer)
        if isinstance(layer, keras.Sequential) or keras_internals.is_plain_functional(layer):
            return keras.models.clone_model(layer, clone_function=strip)
        return keras_internals.with_sublayers_replaced(layer, strip)

    return strip(model)
