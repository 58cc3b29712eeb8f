"""Tracing a step for each shape of batch, for a plan for memory or a Gauss-Newton matrix.

Keras would trace it once for unknown lengths, as soon as it has seen two.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._memory import choice
from mixedgrad._memory.planner import StepPlan
from mixedgrad._training.second_order import fit_step

Around = Callable[[], contextlib.AbstractContextManager[Any]]  # What a trace of the step runs in.
_Shapes = tuple[tuple[int, ...], ...]


def _shapes_of(batch: Any) -> _Shapes:
    flat = tf.nest.flatten(batch, expand_composites=True)
    return tuple(tuple(x.shape) if hasattr(x, "shape") else np.shape(x) for x in flat)


def _is_within(shapes: _Shapes, others: _Shapes) -> bool:
    lengths, most = (sum(each, ()) for each in (shapes, others))
    return list(map(len, shapes)) == list(map(len, others)) and all(map(int.__le__, lengths, most))


class ByShape:
    """Gives each batch its function. Batches no larger than one that needed no plan share one."""

    def __init__(self, make: Callable[[Around], Any], *, may_share: bool = True) -> None:
        self._may_share = may_share
        self._make, self._shared = make, make(functools.partial(choice.HAS_ROOM.set, True))
        self._own: dict[Hashable, Callable[[Any], Any]] = {}
        self._has_room: dict[_Shapes, bool] = {}

    def function_for(self, batch: Any) -> Callable[[Any], Any]:
        shapes = _shapes_of(batch)
        if shapes not in self._own:
            if any(has and _is_within(shapes, each) for each, has in self._has_room.items()):
                return self._shared
            listener = functools.partial(self._note, shapes)
            self._own[shapes] = self._make(functools.partial(choice.LISTENER.set, listener))
        return self._own[shapes]

    def _note(self, shapes: _Shapes, plan: StepPlan) -> None:
        self._has_room[shapes] = plan.has_room and self._has_room.get(shapes, self._may_share)


def _has_one_shape(iterator: Any) -> bool:
    specs = tf.nest.flatten(getattr(iterator, "element_spec", None), expand_composites=True)
    return all(isinstance(x, tf.TensorSpec) and x.shape.is_fully_defined() for x in specs)


def _batches(iterator: Any) -> Iterator[Any]:
    if not isinstance(iterator, tf.distribute.DistributedIterator):
        yield from iterator
        return
    while (batch := iterator.get_next_as_optional()).has_value():
        yield batch.get_value()


def on_iterators(model: keras.Model, make: Callable[[Around], Any]) -> Callable[[Any], Any]:
    """Stands for a function of Keras's that takes `steps_per_execution` steps."""
    functions = ByShape(make, may_share=not fit_step.needs_shapes(model))
    unbroken = make(contextlib.nullcontext)

    def function(iterator: Any) -> Any:
        if model.steps_per_execution > 1 and _has_one_shape(iterator):
            return unbroken(iterator)
        steps = zip(range(model.steps_per_execution), _batches(iterator), strict=False)
        results = [functions.function_for(batch)([batch]) for _, batch in steps]
        if not results:
            raise StopIteration
        return results[-1]

    return function


def on_lists(make: Callable[[Around], Any]) -> Callable[[Any], Any]:
    """Stands for Keras's `predict_function`, which takes a list of batches."""
    functions = ByShape(make)

    def function(batches: Any) -> Any:
        first, *others = (functions.function_for(batch)([batch]) for batch in batches)
        joined = functools.partial(tf.nest.map_structure, lambda *parts: tf.concat(parts, 0))
        return joined(first, *others) if others else first

    return function
