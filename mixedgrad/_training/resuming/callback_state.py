"""What Keras's own callbacks have gathered in a run, such as the epochs without a gain."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.callbacks import Callback, CSVLogger

from mixedgrad._tf import keras_internals
from mixedgrad._tf.epochs import CALLBACK_STATE
from mixedgrad._training.resuming import inventory

_CLASSES = {getattr(keras.callbacks, name, None): name for name in (*CALLBACK_STATE, "CSVLogger")}


def _kind(callback: Callback) -> str:
    return next((_CLASSES[cls] for cls in type(callback).__mro__ if cls in _CLASSES), "")


def has_state(callback: Callback) -> bool:
    return bool(_kind(callback))


def _by_key(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """A callback that was added to the list, or taken out, doesn't move the others' keys."""
    known = filter(has_state, callbacks)
    return inventory.by_name((f"{_kind(x)} {getattr(x, 'monitor', '')}", x) for x in known)


def _state(callback: Callback) -> dict[str, Any]:
    if isinstance(callback, CSVLogger):
        with tf.io.gfile.GFile(callback.filename, "rb") as file:
            return {"rows": np.frombuffer(file.read(), np.uint8)}
    state = {k: v for k, v in vars(callback).items() if k in CALLBACK_STATE[_kind(callback)]}
    if state.get("best_weights") is not None:  # Those that are frozen are in the backup already.
        pairs = zip(state["best_weights"], callback.model.weights, strict=True)
        state["best_weights"] = [None if np.array_equal(a, b.numpy()) else a for a, b in pairs]
    return state


def of(callbacks: Sequence[Callback]) -> dict[str, Any]:
    return {key: _state(each) for key, each in _by_key(callbacks).items()}


def keeping_rows(callbacks: Sequence[Callback], saved: Mapping[str, Any]) -> contextlib.ExitStack:
    """For the run's start, where a `CSVLogger` would empty its file, or keep rows to be redone."""
    with contextlib.ExitStack() as stack:
        for key, callback in _by_key(callbacks).items():
            if isinstance(callback, CSVLogger) and key in saved:
                with tf.io.gfile.GFile(callback.filename, "wb") as file:
                    file.write(saved[key]["rows"].tobytes())
                stack.enter_context(keras_internals.shadowed(callback, "append", True))
        return stack.pop_all()


def restore(callbacks: Sequence[Callback], saved: Mapping[str, Any]) -> None:
    """After the weights are loaded, and after the callbacks have reset themselves."""
    for key, callback in _by_key(callbacks).items():
        state = {} if isinstance(callback, CSVLogger) else dict(saved.get(key, {}))
        if state.get("best_weights") is not None:
            pairs = zip(state["best_weights"], callback.model.weights, strict=True)
            state["best_weights"] = [b.numpy() if a is None else a for a, b in pairs]
        vars(callback).update(state)
