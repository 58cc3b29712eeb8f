"""A name for each of a model's layers that is the same in every process: the route to it."""

import collections
from collections.abc import Iterator
from typing import Any

import keras

from mixedgrad._tf import keras_layers

# A hop is an attribute, and then a key for each container on the way to the layer. Generated names
# differ between runs, so a list's layers go by their class and their number among its instances.
Hop = list[Any]


def _within(value: Any, keys: Hop, cls: Any = keras.Layer) -> Iterator[tuple[Hop, Any]]:
    if isinstance(value, cls):
        yield keys, value
    elif isinstance(value, dict):
        for key, member in value.items():
            if isinstance(key, str):
                yield from _within(member, [*keys, key], cls)
    elif isinstance(value, list | tuple) and len(keys) < 8:
        counts: collections.Counter[str] = collections.Counter()
        for member in value:
            kind = type(member).__name__ if isinstance(member, keras.Layer) else ""
            yield from _within(member, [*keys, f"{kind}[{counts[kind]}]"], cls)
            counts[kind] += 1


def attributes(layer: keras.Layer, cls: Any) -> Iterator[tuple[Hop, Any]]:
    """The instances of `cls` that a layer holds, by themselves or in lists and dictionaries."""
    for name, value in sorted(vars(layer).items()):
        if name != "_layers" and not name.startswith("_self_"):
            yield from _within(value, [name], cls)


def _hops_from(layer: keras.Layer) -> Iterator[tuple[Hop, keras.Layer]]:
    """The steadiest come first."""
    if isinstance(layer, keras.Function | keras.Sequential):
        yield from _within(layer.layers, ["layers"])
    yield from attributes(layer, keras.Layer)
    yield from _within(keras_layers.sublayers(layer), ["_layers"])


def to_layers(model: keras.Layer) -> dict[keras.Layer, list[Hop]]:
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


def follow(layer: keras.Layer | None, route: list[Hop]) -> keras.Layer | None:
    for wanted in route:
        if layer is not None:
            layer = next((part for hop, part in _hops_from(layer) if hop == wanted), None)
    return layer


def as_text(route: list[Hop]) -> str:
    return "/".join(".".join(hop) for hop in route)
