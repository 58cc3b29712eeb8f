"""`save_state` and `load_state`."""

import os
import pathlib
import zlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import Optimizer

from mixedgrad._checks import require_built
from mixedgrad._tf import keras_internals, keras_layers
from mixedgrad._training.guard import journal
from mixedgrad._training.optimizer import part_counts, saved_state
from mixedgrad._training.optimizer.loss_scale import (
    LossScaleOptimizer,
    assignments_for,
    waiting_for_build,
)
from mixedgrad._training.resuming import (
    archive,
    drafts,
    gaps,
    inventory,
    settings,
    step_variables,
    unlisted,
)
from mixedgrad._training.resuming.inventory import Item
from mixedgrad._training.resuming.settings import MismatchError

_SAMPLES = 1024  # Of each frozen weight, in format 1.

Items = dict[str, Item]


def _local(path: str | os.PathLike[str], function: str) -> pathlib.Path:
    if "://" in os.fspath(path):  # pathlib would take it for a folder's name.
        raise ValueError(
            f"{function} needs a local path. Received: {path}. Use a local file, and copy it with "
            "tf.io.gfile.copy."
        )
    return pathlib.Path(path)


def _checksum(variable: Any) -> int:
    return zlib.crc32(np.asarray(variable.numpy()).reshape(-1).view(np.uint8))  # type: ignore[arg-type]


def _checksum_of_samples(variable: Any) -> int:
    flat = tf.reshape(tf.convert_to_tensor(variable), [-1])
    places = np.linspace(0, flat.shape[0] - 1, min(flat.shape[0], _SAMPLES)).astype(np.int64)
    return _checksum(tf.gather(flat, places))


def _values(variables: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {key: np.asarray(each.numpy()) for key, each in variables.items()}


def _entry_of(item: Item) -> dict[str, Any]:
    value = np.asarray(item.variable.numpy())
    return {"path": item.path, "trainable": bool(item.variable.trainable), "value": value}


def _optimizer_entry(optimizer: Optimizer, items: Items) -> dict[str, Any]:
    store: dict[str, Any] = {}
    if waiting_for_build(optimizer) is not None:
        raise ValueError(
            "save_state needs to know which weights an optimizer's slots are for. Received: one "
            "whose state was loaded before it was built. Call its build() on those weights first."
        )
    if isinstance(optimizer, LossScaleOptimizer):
        optimizer.save_own_variables(store)
    else:
        saved_state.write(store, saved_state.State({}, optimizer.variables))
    updates = (
        inventory.keys_of(keras_internals.built_variables(optimizer), items)
        if optimizer.built
        else None
    )
    entry = {"kind": settings.kind_of(optimizer), "updates": updates, "store": store}
    if (counts := part_counts.of(optimizer)) is not None:
        counts.save_own_variables(entry.setdefault(part_counts.NAME, {}))
    return entry


def save_state(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Saves all that training changes, and only a checksum of each weight that is frozen.

    That is the trainable weights, with LoRA's unmerged; statistics; seeds; the state of every
    optimizer that the model holds; and any other variable that an attached model's step has used.
    The file is replaced only once the new one is whole.

    Examples:
        >>> import tempfile
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_state(model, f"{folder}/run.npz")
        ...     _ = model.weights[1].assign([5.0])
        ...     load_state(model, f"{folder}/run.npz")
        >>> model.weights[1].numpy()
        array([0.], dtype=float32)

    Args:
        model: A built model.
        path: A local file of any name.
    """
    require_built(model, "save_state")
    items, optimizers = inventory.variables_of(model), inventory.optimizers_of(model)
    updated = (v for each in optimizers.values() for v in keras_internals.built_variables(each))
    seen = step_variables.of(model)
    changed = seen.written | journal.keys(updated)
    state = {k: v for k, v in items.items() if v.is_state or journal.key(v.variable) in changed}
    contents = {
        "variables": {key: _entry_of(item) for key, item in state.items()},
        "checksums": {k: _checksum(item.variable) for k, item in items.items() if k not in state},
        "settings": settings.of(model),
        "outside": seen.values(),
        "metrics": _values(inventory.metric_variables_of(model)),
        "skips": _values(unlisted.skip_counters(model, create=False)),
        "optimizers": {key: _optimizer_entry(each, items) for key, each in optimizers.items()},
    }
    with drafts.replacing(_local(path, "save_state")) as draft, draft.open("wb") as file:
        archive.write(file, contents)


def variable_assignments(saved: Mapping[str, Any], items: Items) -> saved_state.Assignments:
    for key, entry in saved.items():
        if key not in items:
            raise MismatchError(f"a file with {entry['path']}, which the model lacks")
        variable, value = items[key].variable, entry["value"]
        given, own = (
            (value.dtype.name, value.shape),
            (tf.as_dtype(variable.dtype).name, variable.shape),
        )
        if given[0] != own[0] or not tf.TensorShape(own[1]).is_compatible_with(given[1]):
            raise MismatchError(
                f"a file whose {entry['path']} is {given[0]} {given[1]}, where the model's is "
                f"{own[0]} {tuple(own[1])}"
            )
    return [(items[key].variable, entry["value"]) for key, entry in saved.items()]


def _require_same_training(saved: Mapping[str, Any], items: Items) -> None:
    for key, item in items.items():
        was_trained = saved.get(key, {}).get("trainable", False)
        # A model that isn't attached has no master statistics, and format 1 had no such variable.
        if (
            key not in saved
            and isinstance(item.variable, keras.Variable)
            and not (item.is_weight or item.is_seed)
        ):
            continue
        if item.is_state and key not in saved:
            raise MismatchError(f"a file without {item.path}, which training changes")
        if was_trained != item.variable.trainable:
            states = ("trainable", "frozen") if was_trained else ("frozen", "trainable")
            raise MismatchError(
                "a file in which {} is {}, and a model in which it is {}".format(item.path, *states)
            )


def _require_same_frozen_weights(contents: Mapping[str, Any], items: Items) -> None:
    is_sampled = "checksums" not in contents
    checksum = _checksum_of_samples if is_sampled else _checksum
    for key, saved in contents["frozen" if is_sampled else "checksums"].items():
        if key not in items:
            raise MismatchError(f"a file of a model with {key}, which this one lacks")
        if checksum(items[key].variable) != saved:
            raise MismatchError(
                f"a model whose frozen {items[key].path} differs from the saved run's",
                "The file doesn't hold frozen weights: load the same pretrained ones first.",
            )


def _require_same_optimizer(
    key: str, entry: Any, optimizer: Optimizer | None, items: Items
) -> None:
    if optimizer is None:
        raise MismatchError(f"a file with the optimizer {key}, which the model lacks")
    if entry["kind"] != settings.kind_of(optimizer):
        raise MismatchError(
            f"a file of {entry['kind']}, and a model with {settings.kind_of(optimizer)}"
        )
    if not optimizer.built:
        if not items.keys() >= set(entry["updates"] or ()):
            remedy = "Call its build() with the same variables first."
            raise MismatchError(f"the optimizer {key}, for variables outside the model", remedy)
    elif entry["updates"] is None:
        if gaps.has_stepped(optimizer):
            raise MismatchError(f"a file from before the first step of {key}, which has stepped")
    elif entry["updates"] != inventory.keys_of(keras_internals.built_variables(optimizer), items):
        raise MismatchError(f"a file whose optimizer {key} updates other weights")


def _optimizer_assignments(
    model: keras.Model, entry: Any, optimizer: Optimizer, items: Items
) -> saved_state.Assignments:
    saved, updates = saved_state.read(entry["store"]), entry["updates"]
    if not optimizer.built and updates is not None:
        with model.distribute_strategy.scope():
            optimizer.build([items[key].variable for key in updates])
    try:
        if isinstance(optimizer, LossScaleOptimizer):
            return assignments_for(optimizer, saved)
        return saved_state.assignments(saved_state.State({}, optimizer.variables), saved, optimizer)
    except saved_state.MisfitError as error:
        raise MismatchError(error.problem) from None


def load_state(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Loads what `save_state` saved, so that training goes on exactly as it would have.

    Call it on a model that was built, frozen, attached and compiled as the saved one was, with the
    same frozen weights. An optimizer that isn't built yet is built.

    Raises:
        ValueError: If the file is damaged, of another kind, or doesn't fit. No value has changed.
    """
    require_built(model, "load_state")
    with _local(path, "load_state").open("rb") as file:
        contents = archive.read(file, path)
    items, optimizers = inventory.variables_of(model), inventory.optimizers_of(model)
    assignments = variable_assignments(contents["variables"], items)
    _require_same_training(contents["variables"], items)
    _require_same_frozen_weights(contents, items)
    # A model inside may have been compiled by itself, and never trained.
    entries = {
        key: entry
        for key, entry in contents["optimizers"].items()
        if key in optimizers or entry["updates"] is not None
    }
    for key, entry in entries.items():
        _require_same_optimizer(key, entry, optimizers.get(key), items)
    if "settings" in contents:
        settings.require_same(contents["settings"], model)
    changed = journal.keys(variable for variable, _ in assignments)
    for key, entry in entries.items():
        assignments += _optimizer_assignments(model, entry, optimizers[key], items)
    counts = {k: part_counts.read(each.get(part_counts.NAME, {})) for k, each in entries.items()}
    saved_state.assign(assignments)
    for key, values in counts.items():
        if (held := part_counts.of(optimizers[key])) is not None:
            held.assign(values)
    unlisted.assign_fitting(inventory.metric_variables_of(model), contents.get("metrics", {}))
    unlisted.assign_fitting(unlisted.skip_counters(model, create=True), contents.get("skips", {}))
    step_variables.of(model).written.update(changed)
    step_variables.of(model).assign(contents.get("outside", {}))
    with keras_layers.keeping_a_train_function(model):
        keras_layers.refresh_constants(model)
    gaps.note_whole(model)
