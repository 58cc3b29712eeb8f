"""Making the name `tf.GradientTape` mean ours, for code that calls it by name."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from mixedgrad._tape import GradientTape
from mixedgrad._tf.private import Patch


class _Thread(threading.local):
    steps = 0


STOCK_TAPE = tf.GradientTape

_thread = _Thread()
_everywhere = threading.Event()


def _chooser(stock: type) -> type:
    class Either(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, stock | GradientTape)

    class ChosenTape(GradientTape, metaclass=Either):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not ChosenTape:  # A user's subclass.
                return super().__new__(cls)
            ours = _everywhere.is_set() or _thread.steps
            return (GradientTape if ours else stock)(*args, **kwargs)

    return ChosenTape


_names = (Patch(tf, "GradientTape", _chooser), Patch(tf.autodiff, "GradientTape", _chooser))


def in_training_step() -> bool:
    return _thread.steps > 0


@contextlib.contextmanager
def on_this_thread() -> Iterator[None]:
    _thread.steps += 1
    try:
        with _names[0], _names[1]:
            yield
    finally:
        _thread.steps -= 1


@contextlib.contextmanager
def everywhere() -> Iterator[None]:
    _everywhere.set()
    try:
        with _names[0], _names[1]:
            yield
    finally:
        _everywhere.clear()
