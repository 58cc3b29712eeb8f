"""Keeping moves in `.keras` files.

A layer's config doesn't hold its sublayers' dtypes. So the file's config gets an envelope, with
the model's own config and the way from the model to each moved layer. The weights are as ever.
"""

import functools
import json
import types
import warnings
from collections.abc import Callable
from typing import Any

import keras

from mixedgrad import _routes
from mixedgrad._stabilize import moves
from mixedgrad._stabilize.findings import path_of
from mixedgrad._tf import keras_internals, keras_layers
from mixedgrad._tf.patches import Lease

_FORMAT = 1


def _require_whole(config: dict[str, Any]) -> None:
    wanted = {"format_version": int, "model": dict, "moves": list}
    lacking = [name for name, cls in wanted.items() if not isinstance(config.get(name), cls)]
    for entry in () if lacking else config["moves"]:
        wanted = {"path": str, "route": list, "kept": list, "wide_alone": bool}
        given = entry if isinstance(entry, dict) else {}
        lacking += [name for name, cls in wanted.items() if not isinstance(given.get(name), cls)]
    if lacking:
        raise ValueError(
            "A repaired model's file must say which layers were moved. Received: one whose "
            f"config.json lacks `{lacking[0]}`, so it is damaged or was edited. Build the model, "
            "call load_weights on this file, and call mixedgrad.stabilize again."
        )


def _moves_in(model: Any) -> dict[keras.Layer, moves.Move]:
    layers = list(keras_internals.all_layers(model)) if isinstance(model, keras.Layer) else []
    for layer in layers:
        moves.follow_policy(layer)
    return {layer: how for layer in layers if (how := moves.move_of(layer)) is not None}


def _with_warning(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that saves a model in a format with no place for the moves."""

    @functools.wraps(original)
    def save(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        if _moves_in(model):
            warnings.warn(
                f"An .h5 file or a preset doesn't hold the repair of '{model.name}'. Save it as a "
                ".keras file, or call mixedgrad.stabilize again after loading it.",
                stacklevel=2,
            )
        return original(model, *args, **kwargs)

    return save


def warn_in_presets(model: keras.Layer) -> None:
    """Of keras-hub's tasks and backbones."""
    for each in keras_internals.all_layers(model):
        if hasattr(type(each), "save_to_preset"):
            save = types.MethodType(_with_warning(type(each).save_to_preset), each)
            keras_internals.set_untracked(each, "save_to_preset", save)


@keras.saving.register_keras_serializable("mixedgrad")
class Stabilized:
    """The envelope's class. Loading it gives the model itself."""

    def get_config(self) -> dict[str, Any]:  # Keras registers no class without one.
        raise TypeError("Stabilized only stands in files, and has no instances.")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Layer:
        if isinstance(config.get("format_version"), int) and config["format_version"] > _FORMAT:
            raise ValueError(
                f"This mixedgrad reads repairs up to format {_FORMAT}. Received: format "
                f"{config['format_version']}. Upgrade mixedgrad to load this file."
            )
        _require_whole(config)
        model = keras.saving.deserialize_keras_object(config["model"])
        patches = lease()
        for entry in config["moves"]:
            layer = _routes.follow(model, entry["route"])
            if layer is None:
                warnings.warn(
                    f"The layer {entry['path']} was moved to float32, but the loaded model lacks "
                    "it, so the repair is incomplete. Call mixedgrad.stabilize on it again.",
                    stacklevel=2,
                )
            else:
                how = moves.Move(frozenset(entry["kept"]), entry["wide_alone"])
                moves.move(layer, how, patches)
        warn_in_presets(model)
        return model


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def serialize(model: Any) -> tuple[str, str]:
        config_json, metadata_json = original(model)
        moved = _moves_in(model)
        entries = [
            {"path": path_of(layer), "route": route, **vars(how), "kept": sorted(how.kept)}
            for layer, route in (_routes.to_layers(model) if moved else {}).items()
            if (how := moved.get(layer)) is not None
        ]
        if not entries:
            return config_json, metadata_json
        config = json.loads(config_json)
        envelope = {
            "module": "mixedgrad",
            "class_name": "Stabilized",
            "registered_name": keras.saving.get_registered_name(Stabilized),
            # Where `load_model(compile=False)` looks for it.
            "compile_config": config.pop("compile_config", None),
            "config": {"format_version": _FORMAT, "moves": entries, "model": config},
        }
        return json.dumps(envelope), metadata_json

    return serialize


def lease() -> Lease:
    """For moved layers to hold, since one may be called or saved at any time."""
    legacy = keras_layers.patch_legacy_saving(_with_warning)
    return Lease(moves.CALLS, keras_layers.patch_saved_config(_wrap), legacy)
