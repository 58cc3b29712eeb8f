"""Proving that examples don't interact, which a forward-mode `batch_jacobian` relies on.

An op with no rule for the axis of examples counts as an interaction: that costs speed, where a
wrong guess would cost a wrong Jacobian.
"""

from collections.abc import Sequence
from typing import Any

from mixedgrad._core.pruning import body_of
from mixedgrad._rules.example_axis import Place
from mixedgrad._rules.node import Step
from mixedgrad._rules.registry import entry_for
from mixedgrad._tf.runtime import static_dims


def _follow(steps: Sequence[Step], places: dict[int, Place]) -> str | None:
    """Adds each result's place, or names the op at which examples may interact."""
    for step in steps:
        node, follow = step.node, entry_for(step.node.type).axis
        needed = [(index, key) for index, key in enumerate(node.input_keys) if step.needs[index]]
        if any(key not in places for _, key in needed):
            return node.type
        if (body := body_of(step)) is not None:
            inside = {body.input_keys[index]: places[key] for index, key in needed}
            if (where := _follow(body.steps, inside)) is not None:
                return where
            pairs = zip(node.output_keys, body.output_keys, strict=False)
            places.update((outer, inside[inner]) for outer, inner in pairs if inner in inside)
            continue
        values = [*(node.inputs[index] for index, _ in needed), *node.outputs]
        if follow is None or any(static_dims(value) is None for value in values):
            return node.type
        found = {follow(node, index, places[key]) for index, key in needed}
        place = found.pop()
        if found or place is None:
            return node.type
        places.update(dict.fromkeys(node.output_keys, place))
    return None


def interaction(steps: Sequence[Step], target: Any, source: Any) -> str | None:
    """The op at which examples may interact, or `None` if they provably don't."""
    places = {source: Place(0)}
    where = _follow(steps, places)
    return where or (None if places.get(target, Place(0)) == Place(0) else steps[-1].node.type)
