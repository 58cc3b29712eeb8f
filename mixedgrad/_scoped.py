"""State that lasts for a `with` block, on one thread."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Scoped(Generic[_Value]):
    def __init__(self, default: _Value) -> None:
        self._variable = contextvars.ContextVar("mixedgrad", default=default)

    @property
    def value(self) -> _Value:
        return self._variable.get()

    @contextlib.contextmanager
    def set(self, value: _Value) -> Iterator[_Value]:
        token = self._variable.set(value)
        try:
            yield value
        finally:
            self._variable.reset(token)
