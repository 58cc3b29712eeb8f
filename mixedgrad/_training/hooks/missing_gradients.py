"""Telling the user why a trainable weight gets no gradient in `fit`."""

from contextlib import AbstractContextManager

import keras

from mixedgrad._notices import warn_once
from mixedgrad._tape.gradient_tape import GradientCall, reporting_to

_MOST_NAMED = 5


def explained(model: keras.Model) -> AbstractContextManager[None]:
    def report(call: GradientCall) -> None:
        if len(call.targets) != 1:
            return
        trainable = set(map(id, model.trainable_weights))
        weights = [w for w, gradient in call.pairs if gradient is None and id(w) in trainable]
        lines = [
            f"{w.path}: {call.tape.explain(call.targets[0], w)}" for w in weights[:_MOST_NAMED]
        ]
        if len(weights) > _MOST_NAMED:
            lines.append(f"And {len(weights) - _MOST_NAMED} more.")
        if lines:
            warn_once("\n".join(["Some trainable weights get no gradient.", *lines]))

    return reporting_to(report)
