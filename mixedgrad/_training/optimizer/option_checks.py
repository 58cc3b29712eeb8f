"""Checks of `LossScaleOptimizer`'s arguments."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import keras

from mixedgrad._checks import require, require_flags


def require_plain(inner: Any) -> None:
    is_wrapped = isinstance(inner, keras.optimizers.LossScaleOptimizer)
    plain = isinstance(inner, keras.optimizers.Optimizer) and not is_wrapped
    require(plain, "be a Keras optimizer that isn't wrapped yet", inner_optimizer=inner)


def require_valid(options: Mapping[str, Any]) -> None:
    """Of all the options that can be changed later, since some depend on each other."""
    for name in ("initial_scale", "min_scale", "max_scale"):
        scale = options[name]
        valid = isinstance(scale, numbers.Real) and 2**-126 <= float(scale) <= 2**126
        require(valid, "be a positive number that float32 can hold", **{name: scale})
    least, most = options["min_scale"], options["max_scale"]
    require(least <= most, f"be at most max_scale={most:g}", min_scale=least)
    for name in ("dynamic_growth_steps", "hysteresis", "max_consecutive_skips"):
        count = options[name]
        valid = isinstance(count, numbers.Integral) and int(count) >= 1
        is_lifted = count is None and name == "max_consecutive_skips"
        require(valid or is_lifted, "be an integer of at least 1", **{name: count})
    factor = options["spike_factor"]
    valid = factor is None or (isinstance(factor, numbers.Real) and 1 < float(factor) < math.inf)
    require(valid, "be None or a finite number above 1", spike_factor=factor)
    require_flags(dynamic=options["dynamic"])
