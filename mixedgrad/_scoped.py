"""State that lasts for a `with` block, on one thread or on all."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

_Held = TypeVar("_Held")


class Scoped(Generic[_Held]):
    def __init__(self, default: _Held) -> None:
        self._variable = contextvars.ContextVar("mixedgrad", default=default)

    @property
    def value(self) -> _Held:
        return self._variable.get()

    @contextlib.contextmanager
    def set(self, value: _Held) -> Iterator[_Held]:
        token = self._variable.set(value)
        try:
            yield value
        finally:
            self._variable.reset(token)


class Switch:
    """Is on for the threads inside `here`, and for all while any is inside `everywhere`."""

    def __init__(self, needs: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._needs, self._everywhere, self.on_this_thread = needs, False, Scoped(False)

    def __bool__(self) -> bool:
        return self._everywhere or self.on_this_thread.value

    @contextlib.contextmanager
    def here(self) -> Iterator[None]:
        with self.on_this_thread.set(True), self._needs():
            yield

    @contextlib.contextmanager
    def everywhere(self) -> Iterator[None]:
        self._everywhere = True
        try:
            with self._needs():
                yield
        finally:
            self._everywhere = False
