"""Telling the user why a trainable weight gets no gradient in `fit`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from mixedgrad._notices import warn_once
from mixedgrad._tape import GradientTape, reporting_unconnected

_MOST_NAMED = 5


@contextlib.contextmanager
def explained(model: keras.Model) -> Iterator[None]:
    def report(tape: GradientTape, target: Any, sources: Sequence[Any]) -> None:
        trainable = set(map(id, model.trainable_weights))
        weights = [source for source in sources if id(source) in trainable]
        lines = [f"{w.path}: {tape.explain(target, w)}" for w in weights[:_MOST_NAMED]]
        if len(weights) > _MOST_NAMED:
            lines.append(f"And {len(weights) - _MOST_NAMED} more.")
        if lines:
            warn_once("\n".join(["Some trainable weights get no gradient.", *lines]))

    with reporting_unconnected(report):
        yield
