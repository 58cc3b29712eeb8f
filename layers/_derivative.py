"""`Derivative`."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._functional.derivatives import checked_features, checked_kinds, derivatives
from mixedgrad._tf import keras_internals

from ._wrapper import Wrapper


@keras.saving.register_keras_serializable("mixedgrad")
class Derivative(Wrapper):
    """Returns derivatives of the wrapped layer by its input, in training and in inference.

    >>> Derivative(keras.layers.Dense(3), "jacobian")(tf.ones([4, 2])).shape
    TensorShape([4, 3, 2])

    Args:
        layer: A layer or model with one float input and one output, kept as `.layer`.
        kind: As for `mixedgrad.derivatives`: one kind, or a tuple for a tuple of results.
        features: Indices of the last input axis to differentiate by.
    """

    def __init__(
        self,
        layer: keras.Layer,
        kind: str | Sequence[str] = "jacobian",
        *,
        features: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        kinds, chosen = checked_kinds(kind), checked_features(features)
        super().__init__(layer, **kwargs)
        self.supports_masking = True
        keras_internals.set_untracked(self, "kind", kind if isinstance(kind, str) else kinds)
        keras_internals.set_untracked(self, "features", chosen and tuple(chosen))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The wrapped layer uses the mask, which doesn't fit the shape of a derivative."""

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> Any:
        if tf.nest.is_nested(inputs):
            raise ValueError(
                f"Derivative needs one input tensor. Received: a {type(inputs).__name__}. "
                "Concatenate the inputs, and choose among them with `features`."
            )
        return derivatives(
            lambda x: self._call_layer(x, (), training, mask, {}),
            inputs,
            self.kind,
            features=self.features,
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"kind": self.kind, "features": self.features}
