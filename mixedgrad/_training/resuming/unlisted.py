"""What training changes beside the weights and the optimizers, and Keras's files leave out.

That is seeds, variables that a layer holds but doesn't list, and the count of skipped steps.
"""

from collections.abc import Container, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._training import attachment
from mixedgrad._training.optimizer import part_counts, saved_state
from mixedgrad._training.resuming import inventory

_SKIPS = ("skipped_steps", "consecutive_skips")
_PARTS = "/counts of parts/"


def fits(variable: Any, value: np.ndarray) -> bool:
    return tf.TensorShape(variable.shape).is_compatible_with(value.shape)


def assign_fitting(variables: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    pairs = ((each, np.asarray(values[key])) for key, each in variables.items() if key in values)
    saved_state.assign([pair for pair in pairs if fits(*pair)])


def skip_counters(model: keras.Layer, *, create: bool) -> dict[str, Any]:
    """Those of a model whose optimizer doesn't count for itself."""
    if create and getattr(model, "compiled", False) and attachment.is_attached(model):
        attachment.lasting_ledger(model)
    ledger = attachment.ledger_of(model)
    return {} if ledger is None else {n: getattr(ledger.spare.optimizer, n) for n in _SKIPS}


def variables_of(
    model: keras.Layer, *, create: bool = False, skipped: Container[int] = ()
) -> dict[str, Any]:
    """`skipped` has the `id` of each layer to leave out."""
    items = inventory.variables_of(model).items()
    own = {k: v.variable for k, v in items if not v.is_weight and id(v.layer) not in skipped}
    return own | skip_counters(model, create=create)


def values_of(model: keras.Model) -> dict[str, np.ndarray]:
    """With the counts of an accumulation, for the routes that go by variables alone."""
    values = {key: np.asarray(each.numpy()) for key, each in variables_of(model).items()}
    for key, optimizer in inventory.optimizers_of(model).items():
        if (counts := part_counts.of(optimizer)) is not None:
            values |= {f"{key}{_PARTS}{name}": each for name, each in counts.values().items()}
    return values


def assign(model: keras.Model, values: Mapping[str, Any]) -> None:
    assign_fitting(variables_of(model, create=True), values)
    for key, optimizer in inventory.optimizers_of(model).items():
        own = {
            k.removeprefix(key + _PARTS): v for k, v in values.items() if k.startswith(key + _PARTS)
        }
        if own and (counts := part_counts.of(optimizer)) is not None:
            counts.assign({name: tf.convert_to_tensor(each).numpy() for name, each in own.items()})
