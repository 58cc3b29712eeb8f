"""Giving a wrapper the attributes, methods and config of the optimizer inside it."""

from collections.abc import Mapping
from typing import Any


class InnerOption:
    """An option that every optimizer has, the wrapper too, but that only the inner one uses."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type) -> Any:
        return self if wrapper is None else getattr(wrapper.inner_optimizer, self._name)

    def __set__(self, wrapper: Any, value: Any) -> None:
        if "inner_optimizer" in vars(wrapper):  # Not the defaults that Keras's constructor sets.
            setattr(wrapper.inner_optimizer, self._name, value)


def belongs_to_inner(wrapper: Any, name: str) -> bool:
    """Whether `name` is an attribute of the inner optimizer, and not of the wrapper."""
    own = vars(wrapper)
    # TensorFlow and Keras make these bookkeeping attributes when they find them missing.
    bookkeeping = name.startswith(("__", "_self_", "_track"))
    if bookkeeping or not own.get("_forwards") or name in own or hasattr(type(wrapper), name):
        return False
    return hasattr(own["inner_optimizer"], name)


class WithExtras(dict[str, Any]):
    """A dictionary that also answers for some keys that it doesn't list, compare or save."""

    def __init__(self, listed: Mapping[str, Any] = {}, extras: Mapping[str, Any] = {}) -> None:
        super().__init__(listed)
        self._extras = extras

    def __missing__(self, key: str) -> Any:
        return self._extras[key]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self._extras.get(key, default))
