"""Warnings that are given once for each cause."""

import warnings

_given: set[str] = set()


def warn_once(message: str) -> None:
    # Python's own filter can't do this: TensorFlow and Keras reset its memory as they run.
    if message not in _given:
        _given.add(message)
        warnings.warn(message, stacklevel=2)
