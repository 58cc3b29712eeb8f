"""Tracing Adam's formula once for each shape of weight, since that is much of a first step's time.

It is the same for each weight but for the variables that it names, so one trace is called with
another weight's variables. XLA inlines the calls, and compiles what it would have.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._passes import pipeline
from mixedgrad._tf import graphs, keras_internals
from mixedgrad._tf.runtime import key_of

_FEWEST = 3  # With fewer weights of a shape, a function costs more than it saves.


def _is_known(optimizer: keras.optimizers.Optimizer) -> bool:
    is_adam = type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW)
    return is_adam and keras_internals.has_stock_adam_step(optimizer)


def _kind(variable: Any) -> tuple[tuple[int, ...], tf.DType]:
    return tuple(variable.shape), tf.as_dtype(variable.dtype)


@contextlib.contextmanager
def by_shape(optimizer: keras.optimizers.Optimizer, variables: Sequence[Any]) -> Iterator[None]:
    """For an update of `variables`. A plan for memory would have to see into the calls."""
    is_plain = not (tf.distribute.has_strategy() or pipeline.has_step_pass())
    if not (graphs.under_xla() and is_plain and _is_known(optimizer)):
        yield
        return
    original, counts = optimizer.update_step, collections.Counter(map(_kind, variables))
    traces: dict[Any, tuple[Any, list[int]]] = {}

    def update_step(gradient: Any, variable: tf.Variable, rate: Any) -> None:
        if not isinstance(gradient, tf.Tensor) or counts[_kind(variable)] < _FEWEST:
            original(gradient, variable, rate)
            return
        given = [gradient, tf.convert_to_tensor(rate)]
        specs = tuple(map(tf.TensorSpec.from_tensor, given))
        own = [x.handle for x in (variable, *keras_internals.adam_slots(optimizer, variable))]
        kind = _kind(variable), *((spec.shape, spec.dtype) for spec in specs)
        if kind not in traces:
            step = tf.function(lambda g, r: original(g, variable, r), autograph=False)
            traces[kind] = step.get_concrete_function(*given), list(map(key_of, own))
        trace, first = traces[kind]
        instead = dict(zip(first, own, strict=True))
        graphs.call_flat(trace, given, [instead.get(key_of(x), x) for x in trace.captured_inputs])

    with keras_internals.shadowed(optimizer, "update_step", update_step):
        yield
