"""Wrapping a method of one object, and leaving its class alone."""

from collections.abc import Callable
from typing import Any

from mixedgrad._tf import keras_internals
from mixedgrad._tf.runtime import unconverted

# It takes the original method, bound, and then the object and that method's arguments.
Hook = Callable[..., Any]


class _Wrapped:
    def __init__(self, owner: Any, name: str, hook: Hook) -> None:
        self._owner, self._name, self.hook = owner, name, hook
        own = vars(owner).get(name)  # Someone else may have given this one object a method.
        self._own: Any = own._own if isinstance(own, _Wrapped) else own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method as it would be without us. `inspect.signature` looks here too."""
        cls = type(self._owner)
        return self._own or getattr(cls, self._name).__get__(self._owner, cls)

    @unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.hook(self.__wrapped__, self._owner, *args, **kwargs)


def wrap(owner: Any, name: str, hook: Hook) -> None:
    """In place of any earlier hook of ours."""
    if hook_of(owner, name) is not hook:
        keras_internals.set_untracked(owner, name, _Wrapped(owner, name, hook))


def hook_of(owner: Any, name: str) -> Hook | None:
    own = vars(owner).get(name)
    return own.hook if isinstance(own, _Wrapped) else None
