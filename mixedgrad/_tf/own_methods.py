"""Wrapping a method of one object, and leaving its class alone."""

import functools
from collections.abc import Callable
from typing import Any

from mixedgrad._tf import keras_internals
from mixedgrad._tf.runtime import unconverted

# It takes the original method, bound, and then the object and that method's arguments.
Hook = Callable[..., Any]


class _Wrapped:
    def __init__(self, owner: Any, name: str, hooks: tuple[Hook, ...]) -> None:
        self._owner, self._name, self.hooks = owner, name, hooks
        own = vars(owner).get(name)  # Someone else may have given this one object a method.
        self._own: Any = own._own if isinstance(own, _Wrapped) else own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method as it would be without us. `inspect.signature` looks here too."""
        cls = type(self._owner)
        return self._own or getattr(cls, self._name).__get__(self._owner, cls)

    @unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.__wrapped__
        for hook in reversed(self.hooks):
            method = unconverted(functools.partial(hook, method, self._owner))
        return method(*args, **kwargs)


def wrap(owner: Any, name: str, *hooks: Hook) -> None:
    """In place of any earlier hooks of ours. The first is the outermost."""
    own = vars(owner).get(name)
    if not (isinstance(own, _Wrapped) and own.hooks == hooks):
        keras_internals.set_untracked(owner, name, _Wrapped(owner, name, hooks))
