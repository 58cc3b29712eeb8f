"""Having TensorFlow use our walk for the inside of a loop, a branch or a called function.

Its rules for these build the backward graph, and call one helper to differentiate the body.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from mixedgrad._rules import Adjoint
from mixedgrad._scoped import Scoped
from mixedgrad._tf import graphs

# Takes the body's graph, targets, sources and cotangents.
BodyPullback = Callable[[Any, Sequence[tf.Tensor], Sequence[tf.Tensor], Sequence[Any]], list[Any]]


LENT = Scoped[BodyPullback | None](None)  # What this thread has lent, unless that is running.
# While a call's forward and backward pair is made: where to undo a change to its shared graph.
UNDO = Scoped[contextlib.ExitStack | None](None)


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    def differentiate_body(ys: Any, xs: Any, *args: Any, **kwargs: Any) -> list[Adjoint]:
        pullback = LENT.value
        if pullback is None or "src_graph" not in kwargs:
            return original(ys, xs, *args, **kwargs)
        with LENT.set(None):  # A user's rule in the body may call `tf.gradients`.
            return pullback(kwargs["src_graph"], ys, xs, kwargs["grad_ys"])

    return differentiate_body


_patch = graphs.patch_body_differentiation(_wrap)


@contextlib.contextmanager
def differentiated_by(pullback: BodyPullback) -> Iterator[None]:
    with _patch, LENT.set(pullback):
        yield
