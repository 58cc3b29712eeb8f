"""Looking up and temporarily replacing names that TensorFlow and Keras don't promise to keep."""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import tensorflow as tf

SUPPORTED = "TensorFlow 2.19 to 2.22 with Keras 3.10 to 3.16"
_NEWEST_TESTED = (2, 22)

Wrap = Callable[[Any], Any]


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


class _Site:
    """A name that is patched at present, with the number of users of each of its patches."""

    def __init__(self, owner: Any, name: str) -> None:
        if not hasattr(owner, name):
            raise RuntimeError(unsupported(f"it lacks the private name {owner.__name__}.{name}"))
        self._owner, self._name = owner, name
        self._original, self._inherited = getattr(owner, name), name not in vars(owner)
        self.users: dict[Wrap, int] = {}

    def rewrap(self) -> None:
        """Starts from the original, since threads may end their patches in any order."""
        if self._inherited and not self.users:
            delattr(self._owner, self._name)
            return
        wrapped = functools.reduce(lambda inner, wrap: wrap(inner), self.users, self._original)
        setattr(self._owner, self._name, wrapped)


class Patch:
    """Replaces `owner.name` with `wrap(original)` while anyone, on any thread, holds it."""

    _lock = threading.RLock()
    _sites: ClassVar[dict[tuple[int, str], _Site]] = {}

    def __init__(self, owner: Any, name: str, wrap: Wrap) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._key = id(owner), name

    def __enter__(self) -> None:
        with self._lock:
            site = self._sites[self._key] = self._sites.get(self._key) or _Site(
                self._owner, self._name
            )
            site.users[self._wrap] = site.users.get(self._wrap, 0) + 1
            if site.users[self._wrap] == 1:
                site.rewrap()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            site = self._sites[self._key]
            site.users[self._wrap] -= 1
            if not site.users[self._wrap]:
                del site.users[self._wrap]
                site.rewrap()
            if not site.users:
                del self._sites[self._key]
