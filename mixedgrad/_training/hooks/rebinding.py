"""Making the name `tf.GradientTape` mean ours, for code that calls it by name."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from mixedgrad._tape.gradient_tape import GradientTape
from mixedgrad._tf import runtime
from mixedgrad._tf.patches import Patch


class _Thread(threading.local):
    steps = 0


_thread = _Thread()
_everywhere = threading.Event()


@functools.cache
def _chooser(stock: type) -> type:
    class AnyTape(type):
        def __subclasscheck__(cls, other: type) -> bool:
            if cls is ChosenTape:
                return issubclass(other, runtime.StockTape)
            return super().__subclasscheck__(other)

        def __instancecheck__(cls, instance: Any) -> bool:
            return issubclass(type(instance), cls)

    class ChosenTape(GradientTape, metaclass=AnyTape):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not ChosenTape:  # A user's subclass.
                return super().__new__(cls)
            ours = _everywhere.is_set() or _thread.steps
            return (GradientTape if ours else stock)(*args, **kwargs)

    return ChosenTape


@contextlib.contextmanager
def _rebound() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for module in runtime.modules_that_export_the_tape():
            patches.enter_context(Patch(module, "GradientTape", _chooser))
        yield


def in_training_step() -> bool:
    return _thread.steps > 0


@contextlib.contextmanager
def on_this_thread() -> Iterator[None]:
    _thread.steps += 1
    try:
        with _rebound():
            yield
    finally:
        _thread.steps -= 1


@contextlib.contextmanager
def everywhere() -> Iterator[None]:
    runtime.import_aliases_of_the_tape()
    _everywhere.set()
    try:
        with _rebound():
            yield
    finally:
        _everywhere.clear()
