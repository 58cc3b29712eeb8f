"""What a guarded step, and an epoch of them, reports."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._scoped import Scoped
from mixedgrad._tf.distribution import read
from mixedgrad._tf.patches import Patch, held
from mixedgrad._tf.runtime import converted, key_of, unconverted
from mixedgrad._training.guard import journal
from mixedgrad._training.guard.ledger import Ledger

# For each tensor that a metric's `result` gave, by key: the metric, and the name that it had there.
Origins = dict[int, tuple[keras.Metric, str]]


_origins = Scoped[Origins | None](None)


def _by_name(metric: keras.Metric, result: Any) -> Mapping[str, Any]:
    return result if isinstance(result, dict) else {metric.name: result}


def _wrap_result(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def result(metric: keras.Metric, *args: Any, **kwargs: Any) -> Any:
        returned = converted(original)(metric, *args, **kwargs)
        for name, value in _by_name(metric, returned).items():
            if _origins.value is not None and isinstance(value, tf.Tensor):
                _origins.value[key_of(value)] = metric, name
        return returned

    return unconverted(result)


@contextlib.contextmanager
def tracing_results(metrics: list[keras.Metric]) -> Iterator[Origins]:
    """Finds out which values come from a metric, since a step may log them under any name."""
    origins: Origins = {}
    patches = (Patch(cls, "result", _wrap_result) for cls in set(map(type, metrics)))
    with _origins.set(origins), held(*patches):
        yield origins


def without_the_step(
    logs: dict[str, Any],
    when: tf.Tensor,
    metrics: list[keras.Metric],
    origins: Origins,
    writes: journal.Journal,
) -> dict[str, Any]:
    """`logs`, with the restored metrics' results if `when` holds. Other values stay as they are."""
    results = {
        (id(metric), name): value
        for metric in metrics
        if any(journal.key(variable) in writes.backups for variable in metric.variables)
        for name, value in _by_name(metric, metric.result()).items()
    }
    # What comes out of a called function is a new tensor, so there only the name can tell.
    named = {name: value for (_, name), value in results.items()}

    def restored(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restored(key, each) for key, each in value.items()}
        if not isinstance(value, tf.Tensor):
            return value
        metric, original_name = origins.get(key_of(value), (None, name))
        result = results.get((id(metric), original_name), named.get(name))
        if not isinstance(result, tf.Tensor) or not result.shape.is_compatible_with(value.shape):
            return value
        return tf.where(when, tf.cast(result, value.dtype), value)

    return restored("", logs)


def of_the_guard(ledger: Ledger, *, is_half: bool) -> dict[str, tf.Tensor]:
    """A float32 model has a loss scale to log only if the user gave it a wrapper."""
    scales = [tally.scale() for tally in ledger.used.values()] or [tf.ones(())]
    skips = [read(tally.optimizer.skipped_steps) for tally in ledger.counting]
    norms = [read(tally.spikes.last_norm) for tally in ledger.counting if tally.spikes is not None]
    logs = {
        "loss_scale": functools.reduce(tf.minimum, scales),
        "skipped_steps": tf.cast(functools.reduce(tf.maximum, skips), tf.float32),
    }
    if not is_half and ledger.used.keys() <= {id(ledger.spare.optimizer)}:
        del logs["loss_scale"]
    return logs | ({"gradient_norm": functools.reduce(tf.maximum, norms)} if norms else {})


def as_nan(logs: Any) -> Any:
    """For an epoch that counted no step, whose empty metrics would give a perfect loss of 0."""

    def blank(value: Any) -> Any:
        if tf.is_tensor(value):
            return value * math.nan if tf.as_dtype(value.dtype).is_floating else value
        return math.nan if isinstance(value, float | np.floating) else value

    return keras.tree.map_structure(blank, logs)
