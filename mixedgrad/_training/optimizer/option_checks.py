"""Checks of `LossScaleOptimizer`'s arguments."""

import math
import numbers
from typing import Any

import keras

from mixedgrad._checks import require


def require_plain(inner: Any) -> None:
    is_wrapped = isinstance(inner, keras.optimizers.LossScaleOptimizer)
    plain = isinstance(inner, keras.optimizers.Optimizer) and not is_wrapped
    require(plain, "be a Keras optimizer that isn't wrapped yet", inner_optimizer=inner)


def require_scales(initial_scale: Any, min_scale: Any, max_scale: Any) -> None:
    scales = {"initial_scale": initial_scale, "min_scale": min_scale, "max_scale": max_scale}
    for name, scale in scales.items():
        valid = isinstance(scale, numbers.Real) and 2**-126 <= float(scale) <= 2**126
        require(valid, "be a positive number that float32 can hold", **{name: scale})
    require(min_scale <= max_scale, f"be at most max_scale={max_scale}", min_scale=min_scale)


def require_counts(**counts: Any) -> None:
    for name, count in counts.items():
        valid = isinstance(count, numbers.Integral) and int(count) >= 1
        require(valid, "be an integer of at least 1", **{name: count})


def require_spike_factor(factor: Any) -> None:
    valid = factor is None or (isinstance(factor, numbers.Real) and 1 < float(factor) < math.inf)
    require(valid, "be None or a finite number above 1", spike_factor=factor)
