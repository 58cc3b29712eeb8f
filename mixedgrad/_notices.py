"""Warnings that are given once for each cause."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

_given: set[str] = set()
_silent = contextvars.ContextVar("silent", default=False)


def warn_once(message: str) -> None:
    # Python's own filter can't do this: TensorFlow and Keras reset its memory as they run.
    if message not in _given and not _silent.get():
        _given.add(message)
        warnings.warn(message, stacklevel=2)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """For work of our own, whose warnings would not be about the user's program."""
    token = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(token)
