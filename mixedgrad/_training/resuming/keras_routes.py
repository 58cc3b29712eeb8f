"""Hooks on a model's own ways to save and load. What Keras's files hold is in `_saving/`."""

import base64
import collections
import io
import urllib.parse
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._tf.patches import Method
from mixedgrad._training import attachment
from mixedgrad._training.optimizer import wrapping
from mixedgrad._training.optimizer.loss_scale import is_sharded
from mixedgrad._training.optimizer.sharding import whole_state
from mixedgrad._training.resuming import archive, drafts, gaps, unlisted

_UNLISTED = "mixedgrad_unlisted"  # Its name in a checkpoint and in a state tree.


def on_save(original: Method, _: keras.Model, /, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras empties the old file first, and a kill or a full disk would then leave neither."""
    given = {name: each for name, each in kwargs.items() if each is not None}
    is_plain = not args and given.items() <= {"overwrite": True}.items()
    if not (is_plain and str(filepath).endswith((".keras", ".h5"))):
        return original(filepath, *args, **kwargs)
    with drafts.replacing(str(filepath)) as draft:
        return original(str(draft), **kwargs)


class _InACheckpoint(tf.train.experimental.PythonState):
    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def serialize(self) -> str:
        return base64.b64encode(archive.as_bytes(unlisted.values_of(self._model))).decode()

    def deserialize(self, string_value: str) -> None:
        packed = io.BytesIO(base64.b64decode(string_value))
        unlisted.assign(self._model, archive.read(packed, "a checkpoint's entry"))


def on_trackable_children(
    original: Method, model: keras.Model, save_type: str = "checkpoint", **kwargs: Any
) -> Any:
    """`tf.train.Checkpoint`'s route. Before a first step, a stock checkpoint must match it all."""
    children = original(save_type, **kwargs)
    if save_type != "checkpoint" or attachment.ledger_of(model) is None:
        return children
    return {**children, _UNLISTED: on_lookup_dependency(original, model, _UNLISTED)}


def on_lookup_dependency(original: Method, model: keras.Model, name: str, *args: Any) -> Any:
    if name != _UNLISTED:
        return original(name, *args)
    return vars(model).setdefault(f"_{_UNLISTED}", _InACheckpoint(model))


def on_get_state_tree(original: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    """Keras passes over a path that it doesn't know, and takes a slash for a level of the tree."""
    tree = original(*args, **kwargs)
    values = {urllib.parse.quote(k, safe=""): v for k, v in unlisted.values_of(model).items()}
    if values:
        tree["non_trainable_variables"][_UNLISTED] = values
    return tree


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
    ours = state_tree.get("non_trainable_variables", {}).get(_UNLISTED, {})
    unlisted.assign(model, {urllib.parse.unquote(key): each for key, each in ours.items()})
    gaps.note_possible_load(model)
    missing = [
        v.path for group in saved for v in wanted.get(group, ()) if v.path not in saved[group]
    ]
    if missing:
        warnings.warn(
            f"{len(missing)} variables, such as {missing[0]}, weren't loaded, because the saved "
            "state has none of that path. Give the layers the names that they had.",
            stacklevel=2,
        )
    return result
