"""A model's variables and optimizers, under keys that are the same in every process."""

import collections
import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from mixedgrad import _routes
from mixedgrad._tf import keras_internals, keras_layers, resources
from mixedgrad._tf.runtime import key_of
from mixedgrad._training.guard import journal

_WRITTEN = "_mixedgrad_written"


class Item(NamedTuple):
    """One variable. `is_state`: training changes it, by its nature."""

    variable: Any
    layer: keras.Layer
    is_state: bool
    is_seed: bool = False

    @property
    def path(self) -> str:
        return f"{self.layer.path or self.layer.name}/{self.variable.name.removesuffix(':0')}"


def _own_items(layer: keras.Layer) -> Iterator[tuple[str, Item]]:
    weights, statistics, seeds = keras_layers.own_variables(layer)
    # A quantized layer's integers and scales are its frozen weights.
    keeps_statistics = layer.trainable and getattr(layer, "quantization_mode", None) is None
    for variable in (*weights, *statistics):
        is_statistic = keeps_statistics and any(variable is each for each in statistics)
        name = re.sub(r"^variable_\d+$", "variable", variable.name)
        yield name, Item(variable, layer, variable.trainable or is_statistic)
    for seed in seeds:
        yield "seed generator", Item(seed, layer, is_state=True, is_seed=True)
    for hop, value in _routes.attributes(layer, tf.Variable | tf.random.Generator):
        is_seed = isinstance(value, tf.random.Generator)
        yield _routes.as_text([hop]), Item(value.state if is_seed else value, layer, True, is_seed)


def variables_of(model: keras.Model) -> dict[str, Item]:
    found: dict[str, Item] = {}
    seen: set[int] = set()
    for layer, route in _routes.to_layers(model).items():
        counts: collections.Counter[str] = collections.Counter()
        for name, item in _own_items(layer):
            if item.variable.dtype != "string" and journal.key(item.variable) not in seen:
                seen.add(journal.key(item.variable))
                found[f"{_routes.as_text(route)}/{name}[{counts[name]}]"] = item
                counts[name] += 1
    return found


def optimizers_of(model: keras.Model) -> dict[str, keras.optimizers.Optimizer]:
    found: dict[int, tuple[str, keras.optimizers.Optimizer]] = {}
    for layer, route in _routes.to_layers(model).items():
        for hop, optimizer in _routes.attributes(layer, keras.optimizers.Optimizer):
            found.setdefault(id(optimizer), (_routes.as_text([*route, hop]), optimizer))
    return dict(found.values())


def written(model: keras.Model) -> set[int]:
    """What `journal.key` gives for each variable that the model's steps are known to change.

    Some of those look frozen: a teacher network that a step averages, or a layer that was trained
    in an earlier stage.
    """
    if _WRITTEN not in vars(model):
        keras_internals.set_untracked(model, _WRITTEN, set())
    return vars(model)[_WRITTEN]


def noting_writes(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    keys = written(model)
    return resources.listening(lambda access: keys.update(map(key_of, access.written)))


def has_lora(layer: keras.Layer) -> bool:
    return bool(getattr(layer, "lora_enabled", False))


def seeds_of(model: keras.Model) -> list[Any]:
    return [item.variable for item in variables_of(model).values() if item.is_seed]
