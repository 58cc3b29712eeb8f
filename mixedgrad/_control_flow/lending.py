"""Lending our walk to TensorFlow, for the inside of a loop, a branch or a called function.

TensorFlow's rules for these do the graph surgery, and call one helper to differentiate the body.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._rules.walker import Adjoint
from mixedgrad._tf import graphs

# Takes the body's graph, targets, sources and cotangents.
BodyPullback = Callable[[Any, Sequence[tf.Tensor], Sequence[tf.Tensor], Sequence[Any]], list[Any]]


class _Lent(threading.local):
    pullback: BodyPullback | None = None
    undo: contextlib.ExitStack | None = None


_lent = _Lent()


@contextlib.contextmanager
def _lending(pullback: BodyPullback | None) -> Iterator[None]:
    previous, _lent.pullback = _lent.pullback, pullback
    try:
        yield
    finally:
        _lent.pullback = previous


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    def differentiate_body(ys: Any, xs: Any, *args: Any, **kwargs: Any) -> list[Adjoint]:
        pullback = _lent.pullback
        if pullback is None or "src_graph" not in kwargs:
            return original(ys, xs, *args, **kwargs)
        with _lending(None):  # A user's rule in the body may call `tf.gradients`.
            return pullback(kwargs["src_graph"], ys, xs, kwargs["grad_ys"])

    return differentiate_body


_patch = graphs.patch_body_differentiation(_wrap)


def lent_pullback() -> BodyPullback | None:
    """What this thread has lent, unless that is already running."""
    return _lent.pullback


@contextlib.contextmanager
def differentiated_by(pullback: BodyPullback) -> Iterator[None]:
    with _patch, _lending(pullback):
        yield


@contextlib.contextmanager
def building_a_call() -> Iterator[None]:
    """Around the making of a called function's forward and backward pair."""
    previous = _lent.undo
    try:
        with contextlib.ExitStack() as _lent.undo:
            yield
    finally:
        _lent.undo = previous


def until_the_call_is_built() -> contextlib.ExitStack | None:
    """Where to undo a change to a called function's graph, which other programs share."""
    return _lent.undo
