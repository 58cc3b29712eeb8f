"""Taking over `tf.recompute_grad`, on which `keras.remat` and `RematScope` are built.

TensorFlow would call the function a second time, with new random draws and a second write to each
variable. We call it once, and only note which ops it made.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad._memory.checkpoints import forgetting
from mixedgrad._record import recorder
from mixedgrad._tf import composites, graphs, runtime


class _Thread(threading.local):
    takers = 0


_thread = _Thread()
_everywhere = threading.Event()


@contextlib.contextmanager
def _in_graph() -> Iterator[None]:
    graph = graphs.current_graph()
    start = graph.num_operations()
    yield
    graphs.checkpoints(graph).append(range(start, graph.num_operations()))


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    # A stock tape keeps the values in any case, and wouldn't know ours for the same.
    if not recorder.eager_records() or runtime.stock_tape_is_recording():
        yield
        return
    with forgetting.checkpoint():
        yield


def _as_tensor(value: Any) -> Any:
    """As TensorFlow does in a graph, except that flags, axes and `None` stay as they are."""
    is_data = isinstance(value, float | np.ndarray | np.generic | tf.Variable | keras.Variable)
    return tf.convert_to_tensor(value) if is_data else value


def _is_ours() -> bool:
    # A replica runs on a thread of its own, on behalf of the one that took over.
    on_behalf = _everywhere.is_set() or tf.distribute.has_strategy()
    return recorder.we_are_recording() or _thread.takers > 0 or on_behalf


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    @runtime.unconverted
    def call(decorated: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        function = composites.checkpointed(decorated) if _is_ours() else None
        if function is None:
            return original(decorated, args, kwargs)
        if tf.executing_eagerly():
            with _eagerly():
                return function(*args, **kwargs)
        args = tf.nest.map_structure(_as_tensor, args)
        with _in_graph():
            return function(*args, **kwargs)

    return call


PATCHES = composites.patch_custom_gradient_calls(_wrap)


@contextlib.contextmanager
def on_this_thread() -> Iterator[None]:
    """With no tape open too, since in a graph TensorFlow refuses a layer's keyword arguments."""
    _thread.takers += 1
    try:
        with PATCHES[0], PATCHES[1]:
            yield
    finally:
        _thread.takers -= 1


@contextlib.contextmanager
def everywhere() -> Iterator[None]:
    _everywhere.set()
    try:
        with PATCHES[0], PATCHES[1]:
            yield
    finally:
        _everywhere.clear()
