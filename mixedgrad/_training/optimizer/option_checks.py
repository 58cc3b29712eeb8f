"""Checks of `LossScaleOptimizer`'s arguments."""

import math
import numbers
from typing import Any

import keras


def _require(condition: bool, name: str, requirement: str, value: Any) -> None:
    if not condition:
        raise ValueError(f"`{name}` must be {requirement}. Received: {name}={value!r}.")


def require_plain(inner: Any) -> None:
    is_wrapped = isinstance(inner, keras.optimizers.LossScaleOptimizer)
    plain = isinstance(inner, keras.optimizers.Optimizer) and not is_wrapped
    _require(plain, "inner_optimizer", "a Keras optimizer that isn't wrapped yet", inner)


def require_scales(initial_scale: Any, min_scale: Any, max_scale: Any) -> None:
    scales = {"initial_scale": initial_scale, "min_scale": min_scale, "max_scale": max_scale}
    for name, scale in scales.items():
        valid = isinstance(scale, numbers.Real) and 2**-126 <= float(scale) <= 2**126
        _require(valid, name, "a positive number that float32 can hold", scale)
    _require(min_scale <= max_scale, "min_scale", f"at most max_scale={max_scale}", min_scale)


def require_counts(**counts: Any) -> None:
    for name, count in counts.items():
        valid = isinstance(count, numbers.Integral) and int(count) >= 1
        _require(valid, name, "an integer of at least 1", count)


def require_spike_factor(factor: Any) -> None:
    valid = factor is None or (isinstance(factor, numbers.Real) and 1 < float(factor) < math.inf)
    _require(valid, "spike_factor", "None or a finite number above 1", factor)


def require_booleans(**flags: Any) -> None:
    for name, flag in flags.items():
        _require(flag in (True, False), name, "True or False", flag)
