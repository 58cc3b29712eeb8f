"""The optimizer's entry in a `.keras` or `.weights.h5` file.

Format 1 has `format_version`, the wrapper's variables by name, `inner_<i>` for the inner
optimizer's variables and `master_<i>` for the master weights. Format 2 adds `recent_norms` and
`spike_pressure`, and is written only with `spike_factor`. Format 3 adds a group of its own
(`part_counts.py`). Keras's layouts are read too. They
number the variables from "0": a plain optimizer's own, which its `LossScaleOptimizer` precedes
with an unused step count and learning rate, its growth counter and its scale.
"""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._training.guard import spikes

FORMAT_VERSION = 3
_KERAS_WRAPPER_PREFIX = (None, None, "step_counter", "dynamic_scale")

Assignments = list[tuple[Any, Any]]  # Variables, each with its value.


@dataclasses.dataclass(frozen=True)
class State:
    """An optimizer's variables, or values for them."""

    own: Mapping[str, Any]
    inner: Sequence[Any]
    masters: Sequence[Any] = ()


def write(store: Any, state: State) -> None:
    store["format_version"] = np.int32(1 if state.own.keys().isdisjoint(spikes.STATE) else 2)
    for name, value in state.own.items():
        store[name] = np.asarray(value)
    for prefix, values in (("inner", state.inner), ("master", state.masters)):
        for index, value in enumerate(values):
            store[f"{prefix}_{index}"] = np.asarray(value)


def _numbered(values: Mapping[str, Any], prefix: str) -> list[Any]:
    count = sum(key.startswith(prefix) and key[len(prefix) :].isdigit() for key in values)
    return [values[f"{prefix}{index}"] for index in range(count)]


def _is_keras_wrapper(values: Sequence[np.ndarray]) -> bool:
    """Its third and fifth variables count steps; no optimizer has slots that are integers."""
    return len(values) > 4 and all(values[i].dtype.kind == "i" for i in (0, 2, 4))


def require_known(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This mixedgrad reads optimizer state up to format {FORMAT_VERSION}. "
            f"Received: format {version}. Upgrade mixedgrad."
        )


def read(store: Any) -> State:
    values = {key: np.asarray(store[key]) for key in store.keys()}  # noqa: SIM118 (not a dict)
    if "format_version" not in values:
        ordered = _numbered(values, "")
        if not _is_keras_wrapper(ordered):
            return State({}, ordered)
        own = {
            name: value for name, value in zip(_KERAS_WRAPPER_PREFIX, ordered, strict=False) if name
        }
        return State(own, ordered[len(_KERAS_WRAPPER_PREFIX) :])
    require_known(int(values.pop("format_version")))
    own = {key: value for key, value in values.items() if not key[-1].isdigit()}
    return State(own, _numbered(values, "inner_"), _numbered(values, "master_"))


class MisfitError(ValueError):
    """Saved state that isn't this optimizer's."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"Saved optimizer state must fit the optimizer. Received: {problem}.")
        self.problem = problem


def assignments(
    variables: State, saved: State, optimizer: keras.optimizers.Optimizer
) -> Assignments:
    """For all of `saved`, if it fits."""
    # An optimizer that was saved before its first step has a step count and a rate, but no slots.
    unbuilt = len(saved.inner) <= 2 and all(int(count) == 0 for count in saved.inner[:1])
    pairs = [
        *zip(variables.inner, saved.inner, strict=False),
        *zip(variables.masters, saved.masters, strict=False),
        *((own, saved.own[name]) for name, own in variables.own.items() if name in saved.own),
    ]
    counts_match = unbuilt or len(saved.inner) == len(variables.inner)
    if not counts_match or any(tuple(v.shape) != np.shape(value) for v, value in pairs):
        raise MisfitError(
            f"{len(saved.inner)} variables{' of other shapes' if counts_match else ''} for the "
            f"{len(variables.inner)} of {type(optimizer).__name__}, from another optimizer, other "
            "options or other trainable weights"
        )
    return pairs


def assign(pairs: Assignments) -> None:
    for variable, value in pairs:
        variable.assign(np.asarray(value).astype(tf.as_dtype(variable.dtype).as_numpy_dtype))


def restore_if_it_fits(
    variables: State, saved: State, optimizer: keras.optimizers.Optimizer
) -> None:
    """As in Keras, state that doesn't fit never keeps a model's weights from loading."""
    try:
        assign(assignments(variables, saved, optimizer))
    except MisfitError as error:
        warnings.warn(
            f"The optimizer's state wasn't loaded, though the weights are: the file has "
            f"{error.problem}. Freezing a layer after training has that effect. To keep the state, "
            "save before freezing.",
            stacklevel=2,
        )
