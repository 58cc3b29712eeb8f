"""Making a seed give the same random numbers in half precision as in float32."""

import contextlib
import numbers
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mixedgrad._scoped import Switch
from mixedgrad._tf.patches import Patch, held
from mixedgrad._tf.private import private

_DRAWS = (
    "stateless_random_normal_v2",
    "stateless_random_uniform_v2",
    "stateless_truncated_normal_v2",
)
_ops = private("tensorflow.python.ops.gen_stateless_random_ops_v2", *_DRAWS)
_nn = private("tensorflow.python.ops.nn_ops", "_dropout")


def rounded_from_float32() -> contextlib.ExitStack:
    """On this thread."""
    thread = threading.current_thread()

    def wrap(original: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        def draw(*args: Any, **kwargs: Any) -> tf.Tensor:
            dtype = tf.as_dtype(kwargs.get("dtype", tf.float32))
            if dtype.size > 2 or threading.current_thread() is not thread:
                return original(*args, **kwargs)
            return tf.cast(original(*args, **kwargs | {"dtype": tf.float32}), dtype)

        return draw

    return held(*(Patch(_ops, name, wrap) for name in _DRAWS))


def _wrap_dropout(original: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def dropout(*, rate: Any, uniform_sampler: Callable[..., tf.Tensor], **rest: Any) -> tf.Tensor:
        def draw(shape: Any, dtype: tf.DType) -> tf.Tensor:
            is_wide = EXACT_DROPOUT and dtype.size == 2 and isinstance(rate, numbers.Real)
            return uniform_sampler(shape=shape, dtype=tf.float32 if is_wide else dtype)

        return original(rate=rate, uniform_sampler=draw, **rest)

    return dropout


# A uniform draw in bfloat16 has 128 values, so no rate under 1/128 can be met.
EXACT_DROPOUT = Switch(lambda: Patch(_nn, "_dropout", _wrap_dropout))
