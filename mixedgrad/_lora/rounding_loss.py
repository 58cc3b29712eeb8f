"""What becomes of the adapters' change if the merged weights are rounded, as stock Keras does."""

from collections.abc import Iterable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._dtypes import HALF
from mixedgrad._tf import adapters

_MOST_ROWS = 256  # Of each weight. They are spread evenly, and stand for the rest.


class RoundedChange(NamedTuple):
    """How much of the change is `kept`, and the `error` beside it. Both are shares of its size."""

    kept: float
    error: float


def is_rounded(layer: keras.Layer) -> bool:
    return adapters.has_lora(layer) and tf.as_dtype(layer.compute_dtype) in HALF


def _sums(layer: keras.Layer) -> np.ndarray:
    a, b = adapters.factors(layer)
    a, frozen = (tf.reshape(x, [-1, x.shape[-1]]) for x in (a, adapters.frozen_weight(layer)))
    every = -(-a.shape[0] // _MOST_ROWS)
    a, frozen, b = (tf.cast(x, tf.float64).numpy() for x in (a[::every], frozen[::every], b))
    change, dtype = a @ b, tf.as_dtype(layer.compute_dtype).as_numpy_dtype
    with np.errstate(all="ignore"):
        found = (frozen + change).astype(dtype).astype(float) - frozen.astype(dtype).astype(float)
        products = change * change, found * change, (found - change) ** 2
        return every * np.array([each.sum() for each in products])


def outcome_for(layers: Iterable[keras.Layer]) -> RoundedChange:
    """Over all that have adapters and compute in half precision."""
    size, kept, error = sum(map(_sums, filter(is_rounded, layers)), np.zeros(3)).tolist()
    return RoundedChange(kept / size, (error / size) ** 0.5) if size else RoundedChange(1, 0)
