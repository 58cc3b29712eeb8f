"""Keeping moves in `.keras` files.

A layer's config doesn't hold its sublayers' dtypes. So the file's config gets an envelope, with
the model's own config and the way from the model to each moved layer. The weights are as ever.
"""

import collections
import functools
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from mixedgrad._range import moves
from mixedgrad._range.findings import path_of
from mixedgrad._tf import keras_layers

_FORMAT = 1
# A hop is an attribute, and then a key for each container on the way to the layer. Generated names
# differ between runs, so a list's layers go by their class and their number among its instances.
Hop = list[Any]


def _within(value: Any, keys: Hop) -> Iterator[tuple[Hop, keras.Layer]]:
    if isinstance(value, keras.Layer):
        yield keys, value
    elif isinstance(value, dict):
        for key, member in value.items():
            if isinstance(key, str):
                yield from _within(member, [*keys, key])
    elif isinstance(value, list | tuple) and len(keys) < 8:
        counts: collections.Counter[str] = collections.Counter()
        for member in value:
            kind = type(member).__name__ if isinstance(member, keras.Layer) else ""
            yield from _within(member, [*keys, f"{kind}[{counts[kind]}]"])
            counts[kind] += 1


def _hops_from(layer: keras.Layer) -> Iterator[tuple[Hop, keras.Layer]]:
    """The steadiest come first."""
    if isinstance(layer, keras.Function | keras.Sequential):
        yield from _within(layer.layers, ["layers"])
    for name, value in sorted(vars(layer).items()):
        if name != "_layers" and not name.startswith("_self_"):
            yield from _within(value, [name])
    yield from _within(keras_layers.sublayers(layer), ["_layers"])


def _routes(model: keras.Layer) -> dict[keras.Layer, list[Hop]]:
    routes: dict[keras.Layer, list[Hop]] = {model: []}
    waiting = collections.deque([model])
    while waiting:
        layer = waiting.popleft()
        own = set(keras_layers.sublayers(layer))
        for hop, part in _hops_from(layer):
            if part in own and part not in routes:
                routes[part] = [*routes[layer], hop]
                waiting.append(part)
    return routes


def _follow(layer: keras.Layer | None, route: list[Hop]) -> keras.Layer | None:
    for wanted in route:
        if layer is not None:
            layer = next((part for hop, part in _hops_from(layer) if hop == wanted), None)
    return layer


@keras.saving.register_keras_serializable("mixedgrad")
class Stabilized:
    """The envelope's class. Loading it gives the model itself."""

    def get_config(self) -> dict[str, Any]:  # Keras registers no class without one.
        raise TypeError("Stabilized only stands in files, and has no instances.")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Layer:
        if config["format_version"] > _FORMAT:
            raise ValueError(
                f"This mixedgrad reads repairs up to format {_FORMAT}. Received: format "
                f"{config['format_version']}. Upgrade mixedgrad to load this file."
            )
        model = keras.saving.deserialize_keras_object(config["model"])
        honour_moves()
        for entry in config["moves"]:
            layer = _follow(model, entry["route"])
            if layer is None:
                warnings.warn(
                    f"The layer {entry['path']} was moved to float32, but the loaded model lacks "
                    "it, so the repair is incomplete. Call mixedgrad.stabilize on it again.",
                    stacklevel=2,
                )
            else:
                moves.move(layer, moves.Move(frozenset(entry["kept"]), entry["wide_alone"]))
        return model


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def serialize(model: Any) -> tuple[str, str]:
        config_json, metadata_json = original(model)
        routes = _routes(model) if isinstance(model, keras.Layer) else {}
        entries = [
            {
                "path": path_of(layer),
                "route": route,
                **vars(how),
                "kept": sorted(how.kept),
            }
            for layer, route in routes.items()
            if (how := moves.move_of(layer)) is not None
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


@functools.cache
def honour_moves() -> None:
    """From now on, since a moved layer may be called or saved at any time."""
    moves.CALLS.__enter__()
    keras_layers.patch_saved_config(_wrap).__enter__()
