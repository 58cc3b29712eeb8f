"""The variables that a model's training is seen to use, whoever holds them.

Some look frozen and are written all the same, such as a teacher that a step averages. Others lie
outside the model, such as a loss's weight that a callback anneals. No other process can find those
until a step uses them, so their saved values wait for that.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._tf import distribution, keras_internals, resources
from mixedgrad._tf.runtime import key_of
from mixedgrad._training import attachment
from mixedgrad._training.guard import journal
from mixedgrad._training.optimizer import part_counts
from mixedgrad._training.resuming import inventory

_ATTRIBUTE = "_mixedgrad_step_variables"


def _label(handle: tf.Tensor) -> str:
    return f"{resources.variable_name(handle)} {resources.variable_dtype(handle)!r}"


class StepVariables:
    """Of one model.

    Attributes:
        written: What `journal.key` gives for each variable that training is known to change.
    """

    def __init__(self, model: keras.Model) -> None:
        self.written: set[int] = set()
        self._model = model
        self._used: dict[int, tf.Tensor] = {}  # Their handles, in the order of their first uses.
        self._waiting: dict[str, np.ndarray] = {}
        self._assigned: set[int] = set()

    def _inside(self) -> set[int]:
        model, ledger = self._model, attachment.lasting_ledger(self._model)
        variables = [
            *(item.variable for item in inventory.variables_of(model).values()),
            *(v for each in inventory.optimizers_of(model).values() for v in each.variables),
            *inventory.metric_variables_of(model).values(),
            *ledger.variables,
        ]
        return {key_of(copy.handle) for each in variables for copy in distribution.copies_of(each)}

    def _outside(self) -> Iterator[tuple[str, tf.Tensor]]:
        """Each replica's copy of a variable gets the same name."""
        inside = self._inside() if self._used else set()
        named = [(_label(each), each) for key, each in self._used.items() if key not in inside]
        named = [pair for pair in named if part_counts.NAME not in pair[0]]
        for device in {handle.device for _, handle in named}:
            yield from inventory.by_name(x for x in named if x[1].device == device).items()

    def values(self) -> dict[str, np.ndarray]:
        """Of the variables outside the model."""
        return self._waiting | {
            name: np.asarray(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
            for name, handle in self._outside()
            if (dtype := resources.variable_dtype(handle)) != tf.string
            and tf.raw_ops.VarIsInitializedOp(resource=handle)
        }

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        self._waiting, self._assigned = dict(values), set()
        self._assign_what_is_found()

    def _assign_what_is_found(self) -> None:
        with tf.init_scope(), resources.unheard():
            for name, handle in self._outside() if self._waiting else ():
                if name in self._waiting and key_of(handle) not in self._assigned:
                    self._assigned.add(key_of(handle))
                    tf.raw_ops.AssignVariableOp(resource=handle, value=self._waiting[name])

    def _hear(self, access: resources.Access) -> None:
        self.written.update(map(key_of, access.written))
        for handle in access.used:
            is_new = key_of(handle) not in self._used and not tf.is_symbolic_tensor(handle)
            if is_new and resources.variable_dtype(handle) is not None:
                self._used[key_of(handle)] = handle
                if self._waiting.keys() & inventory.by_name([(_label(handle), handle)]).keys():
                    self._assign_what_is_found()

    def in_a_step(self) -> contextlib.AbstractContextManager[None]:
        return resources.listening(self._hear)

    def between_steps(self) -> contextlib.AbstractContextManager[None]:
        """Notes the frozen weights that a callback changes."""

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def assign(variable: keras.Variable, /, *args: Any, **kwargs: Any) -> Any:
                if variable.trainable or not tf.executing_eagerly():
                    return original(variable, *args, **kwargs)
                before = tf.convert_to_tensor(variable)
                result = original(variable, *args, **kwargs)
                if not np.array_equal(before, tf.convert_to_tensor(variable)):
                    self.written.add(journal.key(variable))
                return result

            return assign

        return keras_internals.patch_assign(wrap)


def of(model: keras.Model) -> StepVariables:
    if _ATTRIBUTE not in vars(model):
        keras_internals.set_untracked(model, _ATTRIBUTE, StepVariables(model))
    return vars(model)[_ATTRIBUTE]
