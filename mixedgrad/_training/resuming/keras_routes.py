"""Hooks on Keras's ways to save and load, which make them exact or say that they aren't."""

import collections
import contextlib
import io
import pathlib
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from mixedgrad._notices import warn_once
from mixedgrad._tf import keras_internals
from mixedgrad._tf.patches import Method
from mixedgrad._training.optimizer import saved_state, wrapping
from mixedgrad._training.optimizer.loss_scale import is_sharded
from mixedgrad._training.optimizer.sharding import whole_state
from mixedgrad._training.resuming import archive, gaps, inventory, state

# A backup has this beside Keras's own groups: an archive of what those leave out or merge.
_REST = "mixedgrad_state"
_PLAIN_SAVE = {"overwrite": True}.items()


def _is_backup(filepath: Any) -> bool:
    return pathlib.PurePath(str(filepath)).name == keras_internals.BACKUP_NAME


def _warn_of_merging(model: keras.Model) -> None:
    has_lora = any(map(inventory.has_lora, keras_internals.all_layers(model)))
    if has_lora and any(map(gaps.has_stepped, wrapping.optimizers_within(model))):
        warn_once(
            "Keras's files merge LoRA's adapters into the kernels. That is right for inference, "
            f"but training can't go on from one. {gaps.REMEDY}"
        )


def on_save(
    original: Method, model: keras.Model, /, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    is_one_file = str(filepath).endswith((".keras", ".h5")) and kwargs.items() <= _PLAIN_SAVE
    if is_one_file and not args and any(map(is_sharded, wrapping.optimizers_within(model))):
        # Keras has opened the file by the time that it waits for the other workers' shares.
        with _draft_of(str(filepath)) as draft:
            result = original(str(draft))
    else:
        result = original(filepath, *args, **kwargs)
    _warn_of_merging(model)
    return result


@contextlib.contextmanager
def _draft_of(filepath: str) -> Iterator[pathlib.Path]:
    if "://" not in filepath:
        with archive.replacing(pathlib.Path(filepath)) as draft:
            yield draft
        return
    with tempfile.TemporaryDirectory() as folder:
        yield (draft := pathlib.Path(folder, pathlib.PurePath(filepath).name))
        tf.io.gfile.copy(draft, filepath, overwrite=True)


def on_save_weights(
    original: Method, model: keras.Model, /, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    if not _is_backup(filepath) or args or kwargs != {"overwrite": True}:
        return on_save(original, model, filepath, *args, **kwargs)
    items = inventory.variables_of(model).items()
    rest = {k: state.entry_of(v) for k, v in items if v.is_seed or inventory.has_lora(v.layer)}
    with _draft_of(str(filepath)) as draft:
        original(filepath=str(draft))
        if rest:
            archive.write(packed := io.BytesIO(), rest)
            with h5py.File(draft, "a") as file:
                file[_REST] = np.frombuffer(packed.getbuffer(), np.uint8)
    return None


def _rest_in(filepath: Any) -> Mapping[str, Any]:
    with tf.io.gfile.GFile(str(filepath), "rb") as stream, h5py.File(stream, "r") as file:
        return archive.read(io.BytesIO(file[_REST][()]), filepath) if _REST in file else {}


def on_load_weights(
    original: Method, model: keras.Model, /, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    result = original(filepath, *args, **kwargs)
    gaps.note_possible_load(model)
    if _is_backup(filepath) and (rest := _rest_in(filepath)):
        # Another model, such as one without LoRA, gets Keras's part. `gaps` warns if it trains on.
        with contextlib.suppress(state.MismatchError):
            saved_state.assign(state.variable_assignments(rest, inventory.variables_of(model)))
            gaps.note_whole(model)
    return result


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _under_own_paths(
    optimizer: keras.optimizers.Optimizer, saved: dict[str, Any]
) -> dict[str, Any]:
    """An optimizer's paths depend on its generated name, and on where it was built."""
    by_name = collections.defaultdict(list)
    for path, value in saved.items():
        by_name[path.rpartition("/")[2]].append(value)
    unique = {name: values[0] for name, values in by_name.items() if len(values) == 1}
    return {
        each.path: unique[each.name] for each in optimizer.variables if each.name in unique
    } | saved


def on_set_state_tree(original: Method, model: keras.Model, /, state_tree: Any) -> Any:
    """Orbax's route. Keras assigns by path, and passes over any that it doesn't find."""
    saved = {group: dict(_flat(tree)) for group, tree in state_tree.items()}
    wanted = {
        "trainable_variables": model.trainable_variables,
        "non_trainable_variables": model.non_trainable_weights,
    }
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and "optimizer_variables" in saved:
        if not optimizer.built and wrapping.has_standard_step(model):
            with model.distribute_strategy.scope():
                optimizer.build(model.trainable_variables)
        if is_sharded(optimizer):
            raise ValueError(whole_state.REFUSAL.format("A state tree, such as Orbax's,"))
        has_slots = any(np.ndim(value) for value in saved["optimizer_variables"].values())
        saved["optimizer_variables"] = _under_own_paths(optimizer, saved["optimizer_variables"])
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        wanted["optimizer_variables"] = inner.variables if has_slots else []
    result = original(saved)
    gaps.note_possible_load(model)
    missing = [
        v.path for group in saved for v in wanted.get(group, ()) if v.path not in saved[group]
    ]
    if missing:
        warnings.warn(
            f"{len(missing)} variables, such as {missing[0]}, weren't loaded, because the saved "
            f"state has none of that path. Give the layers the names that they had. {gaps.REMEDY}",
            stacklevel=2,
        )
    return result
