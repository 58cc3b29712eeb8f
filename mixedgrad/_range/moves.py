"""Layers that were moved to float32, and the casts that let them sit among the others.

A moved layer computes in float32, but its sublayers keep their own dtypes. Their results are
widened for it, so its `x + y` sees one dtype. Its own results are narrowed again, unless its
caller was moved too.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from mixedgrad._dtypes import HALF
from mixedgrad._tf import keras_internals, keras_layers

Observer = Callable[[keras.Layer, Callable[[], Any]], Any]

_ATTRIBUTE = "_mixedgrad_move"


@dataclasses.dataclass(frozen=True)
class Move:
    kept: frozenset[int] = frozenset()  # The positions of results that were float32 all along.
    wide_alone: bool = False  # Whether the others stay wide when no layer is the caller.


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()


def move_of(layer: keras.Layer | None) -> Move | None:
    return None if layer is None else vars(layer).get(_ATTRIBUTE)


def move(layer: keras.Layer, how: Move | None) -> Callable[[], None]:
    """Returns the way back. It takes effect only while `CALLS` is held."""
    before, policy = move_of(layer), layer.dtype_policy

    def undo() -> None:
        keras_internals.set_untracked(layer, _ATTRIBUTE, before)
        keras_layers.set_policy(layer, policy)

    keras_internals.set_untracked(layer, _ATTRIBUTE, how)
    keras_layers.set_policy(layer, keras_layers.widened(policy))
    return undo


def is_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)


def _cast(outputs: Any, dtype: Any, is_chosen: Callable[[int, tf.DType], bool]) -> Any:
    flat = keras.tree.flatten(outputs)
    chosen = [i for i, each in enumerate(flat) if is_tensor(each) and is_chosen(i, each.dtype)]
    for i in chosen:
        flat[i] = keras_internals.with_mask_of(flat[i], tf.cast(flat[i], dtype))
    return keras.tree.pack_sequence_as(outputs, flat) if chosen else outputs


def narrowed(outputs: Any, how: Move) -> Any:
    return _cast(outputs, tf.float16, lambda i, dtype: dtype == tf.float32 and i not in how.kept)


def _handed_over(layer: keras.Layer, outputs: Any) -> Any:
    caller, how = keras_internals.running_layer(), move_of(layer)
    if move_of(caller) is not None:
        return _cast(outputs, tf.float32, lambda _, dtype: dtype in HALF)
    if how is None or (caller is None and how.wide_alone):
        return outputs
    return narrowed(outputs, how)


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        how = move_of(layer)
        if how is not None and layer.compute_dtype == "float16":  # `quantize` sets a new policy.
            move(layer, how)
        if _thread.observer is None or not tf.executing_eagerly():
            return _handed_over(layer, original(layer, *args, **kwargs))
        rewind = keras_layers.bookmark((args, kwargs))

        def run() -> Any:
            rewind()
            return original(layer, *args, **kwargs)

        return _handed_over(layer, _thread.observer(layer, run))

    return call


CALLS = keras_layers.patch_layer_calls(_wrap)


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    """Gives `observer` each eager call of a layer on this thread, to run as often as it likes."""
    before, _thread.observer = _thread.observer, observer
    try:
        with CALLS:
            yield
    finally:
        _thread.observer = before
