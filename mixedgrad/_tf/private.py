"""Looking up and temporarily replacing names that TensorFlow and Keras don't promise to keep."""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

SUPPORTED = "TensorFlow 2.19 to 2.22 with Keras 3.10 to 3.16"
_NEWEST_TESTED = (2, 22)


def version() -> tuple[int, ...]:
    return tuple(int(part) for part in tf.__version__.split(".")[:2])


def is_untested_version() -> bool:
    return version() > _NEWEST_TESTED


def unsupported(problem: str) -> str:
    """The message for an installation that mixedgrad can't work with."""
    return (
        f"mixedgrad can't run on this installation: {problem}. Received: TensorFlow "
        f"{tf.__version__} with Keras {keras.__version__}. Install {SUPPORTED}, "
        "or a newer mixedgrad."
    )


def require_tensorflow_backend(error: type[Exception] = RuntimeError) -> None:
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise error(
            f"mixedgrad needs Keras's TensorFlow backend. Received: backend={backend!r}. "
            "Set KERAS_BACKEND=tensorflow before importing keras."
        )


def private(module: str, *names: str) -> Any:
    """Imports `module`, having checked that it has each of the (dotted) `names`."""
    missing = module
    try:
        imported = importlib.import_module(module)
        for name in names:
            missing = f"{module}.{name}"
            functools.reduce(getattr, name.split("."), imported)
    except (ImportError, AttributeError) as error:
        raise ImportError(unsupported(f"it lacks the private name {missing}")) from error
    return imported


class Patch:
    """Replaces `owner.name` with `wrap(original)` while anyone, on any thread, holds it."""

    _lock = threading.RLock()

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._users = 0
        self._original: Any = None
        self._inherited = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                if not hasattr(self._owner, self._name):
                    name = f"{self._owner.__name__}.{self._name}"
                    raise RuntimeError(unsupported(f"it lacks the private name {name}"))
                self._original = getattr(self._owner, self._name)
                self._inherited = self._name not in vars(self._owner)
                setattr(self._owner, self._name, self._wrap(self._original))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
            if self._inherited:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._original)
