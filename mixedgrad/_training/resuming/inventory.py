"""A model's variables and optimizers, under keys that are the same in every process."""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import keras
import tensorflow as tf

from mixedgrad import _routes
from mixedgrad._tf import keras_layers
from mixedgrad._training.guard import journal

_Named = TypeVar("_Named")


class Item(NamedTuple):
    """One variable.

    Attributes:
        is_state: Whether training changes it, by its nature.
        is_weight: Whether Keras lists it among its layer's weights, and so saves it.
    """

    variable: Any
    layer: keras.Layer
    is_state: bool
    is_weight: bool = False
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
        yield name, Item(variable, layer, variable.trainable or is_statistic, is_weight=True)
    for seed in seeds:
        yield "seed generator", Item(seed, layer, is_state=True, is_seed=True)
    for hop, value in _routes.attributes(layer, tf.Variable | tf.random.Generator):
        is_seed = isinstance(value, tf.random.Generator)
        variable = value.state if is_seed else value
        yield _routes.as_text([hop]), Item(variable, layer, is_state=True, is_seed=is_seed)


def _untracked_items(layer: keras.Layer) -> Iterator[tuple[str, Item]]:
    """Keras's variables that it doesn't list, such as a stateful LSTM's state."""
    for hop, variable in _routes.attributes(layer, keras.Variable):
        yield _routes.as_text([hop]), Item(variable, layer, is_state=True)


def variables_of(model: keras.Layer) -> dict[str, Item]:
    found: dict[str, Item] = {}
    seen: set[int] = set()
    routes = _routes.to_layers(model)
    for items_of in (_own_items, _untracked_items):
        for layer, route in routes.items():
            counts: collections.Counter[str] = collections.Counter()
            for name, item in items_of(layer):
                if item.variable.dtype != "string" and journal.key(item.variable) not in seen:
                    seen.add(journal.key(item.variable))
                    found[f"{_routes.as_text(route)}/{name}[{counts[name]}]"] = item
                    counts[name] += 1
    return found


def keys_of(variables: Iterable[Any], items: dict[str, Item]) -> list[str | None]:
    """`None` for one that isn't the model's."""
    by_handle = {journal.key(item.variable): key for key, item in items.items()}
    return [by_handle.get(journal.key(each)) for each in variables]


def seeds_of(model: keras.Model) -> list[Any]:
    return [item.variable for item in variables_of(model).values() if item.is_seed]


def optimizers_of(model: keras.Layer) -> dict[str, keras.optimizers.Optimizer]:
    found: dict[int, tuple[str, keras.optimizers.Optimizer]] = {}
    for layer, route in _routes.to_layers(model).items():
        for hop, optimizer in _routes.attributes(layer, keras.optimizers.Optimizer):
            found.setdefault(id(optimizer), (_routes.as_text([*route, hop]), optimizer))
    return dict(found.values())


def by_name(named: Iterable[tuple[str, _Named]]) -> dict[str, _Named]:
    """For things with no route. A generated name's number depends on what was made before it."""
    found: dict[str, _Named] = {}
    counts: collections.Counter[str] = collections.Counter()
    for name, each in named:
        steady = re.sub(r"_\d+(?=[/_ :]|$)", "", name)
        found[f"{steady}[{counts[steady]}]"] = each
        counts[steady] += 1
    return found


def metric_variables_of(model: keras.Model) -> dict[str, keras.Variable]:
    metrics = keras_layers.metrics_within(model)
    return by_name((f"{each.name}/{v.name}", v) for each in metrics for v in each.variables)


def adapters_of(layer: keras.Layer) -> list[keras.Variable]:
    """A and B."""
    return [each for each in keras_layers.own_variables(layer)[0] if each.name.startswith("lora_")]
