"""What decides the order of the batches that Python code makes, as a `PyDataset` does.

That is the global random generators, and whatever the dataset changes between epochs.
"""

import inspect
import random
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import keras
import numpy as np

_SAMPLED = 4096  # Of a long sequence. A shuffle moves nearly every element.
_SCALARS = (bool, int, float, str, type(None), np.generic)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(state)


def _places_in(owner: Any, depth: int = 1) -> dict[str, tuple[Any, str]]:
    """By path, the holder and the name of each attribute, and of a helper's, such as a sampler."""
    found = {}
    for name, value in list(vars(owner).items()):
        found[name] = owner, name
        is_code = callable(value) or inspect.ismodule(value)
        if depth and hasattr(value, "__dict__") and not (is_code or isinstance(value, _GENERATORS)):
            found |= {f"{name}.{path}": each for path, each in _places_in(value, depth - 1).items()}
    return found


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object


def _digest(value: Any) -> Hashable:
    if _is_array(value):
        return zlib.crc32(value.flat[:: value.size // _SAMPLED + 1].tobytes())
    if isinstance(value, list | np.ndarray):
        return tuple(map(id, value[:: len(value) // _SAMPLED + 1]))
    return value if isinstance(value, _SCALARS) else id(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(each, _SCALARS) for each in value)
    return _is_array(value) or isinstance(value, _SCALARS)


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_copied, value))
    if isinstance(value, np.generic):
        return value.item()
    return np.array(value) if _is_array(value) else value


class PythonState:
    """Of one run's data. `adapter` is Keras's, which tells a `PyDataset` of each epoch."""

    def __init__(self, adapter: Any) -> None:
        self.dataset: keras.utils.PyDataset | None = getattr(adapter, "py_dataset", None)
        self._changed: set[str] = set()
        for name in () if self.dataset is None else ("on_epoch_begin", "on_epoch_end"):
            setattr(adapter, name, self._noting_changes(getattr(adapter, name)))

    def _places(self) -> dict[str, tuple[Any, str]]:
        return {} if self.dataset is None else _places_in(self.dataset)

    def _values(self) -> dict[str, Any]:
        return {path: vars(holder)[name] for path, (holder, name) in self._places().items()}

    def _noting_changes(self, method: Callable[[], None]) -> Callable[[], None]:
        def noting() -> None:
            held = self._values()  # So that no new object gets an old one's `id`.
            before = {path: _digest(each) for path, each in held.items()}
            method()
            self._changed |= {k for k, v in self._values().items() if _digest(v) != before.get(k)}

        return noting

    def _changed_values(self) -> dict[str, Any]:
        pairs = ((path, each) for path, each in self._values().items() if path in self._changed)
        return {path: each for path, each in pairs if not isinstance(each, _GENERATORS)}

    def unsaved(self) -> list[str]:
        """The attributes that change between epochs, and that a file can't hold."""
        return [path for path, each in self._changed_values().items() if not _is_plain(each)]

    def snapshot(self) -> dict[str, Any]:
        generators = {k: v for k, v in self._values().items() if isinstance(v, _GENERATORS)}
        # All or none: inputs that are reordered without their labels would be worse than either.
        changed = {} if self.unsaved() else self._changed_values()
        return {
            "global": list(map(_generator_state, (random, np.random))),
            "generators": {path: _generator_state(each) for path, each in generators.items()},
            "attributes": {path: _copied(each) for path, each in changed.items()},
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        places, values = self._places(), self._values()
        for generator, state in zip((random, np.random), snapshot["global"], strict=True):
            _set_generator(generator, state)
        for path in snapshot["generators"].keys() & values.keys():
            _set_generator(values[path], snapshot["generators"][path])
        for path in snapshot["attributes"].keys() & places.keys():
            setattr(*places[path], _copied(snapshot["attributes"][path]))
            self._changed.add(path)
