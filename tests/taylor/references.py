"""Derivatives of any order by nested stock tapes, and what Taylor mode must not need."""

import contextlib
import functools
from unittest import mock

import tensorflow as tf

from mixedgrad._taylor import propagation
from tests.support import STOCK_TAPE


def nested(f, x, index):
    """The derivative by these flat positions of an example. `f` gives one number for each."""
    if not index:
        return f(x)
    with STOCK_TAPE() as tape:
        tape.watch(x)
        y = nested(f, x, index[:-1])
    slopes = tape.gradient(y, x, unconnected_gradients="zero")
    return tf.reshape(tf.reshape(slopes, [len(x), -1])[:, index[-1]], y.shape)


def nested_apart(f, x, index):
    """The same where examples interact: each one's by its own input, with the others held."""
    with_row = lambda b, row: f(tf.concat([x[:b], row, x[b + 1 :]], 0))[b : b + 1]
    rows = (nested(functools.partial(with_row, b), x[b : b + 1], index) for b in range(len(x)))
    return tf.concat(list(rows), 0)


def nested_laplacian(f, x):
    return tf.add_n([nested(f, x, (i, i)) for i in range(x.shape[1:].num_elements())])


def scalar(f):
    """One number for each example, in which no output's part cancels another's."""

    def weighted(x):
        y = f(x)
        flat = tf.reshape(y, [-1, y.shape[1:].num_elements()])
        weights = 1.5 + tf.sin(tf.range(flat.shape[1], dtype="float32"))
        return tf.reduce_sum(flat * tf.cast(weights, y.dtype), 1)

    return weighted


@contextlib.contextmanager
def noting_fallbacks():
    """Yields a list, which gets the type of each op that is differentiated in the nested way."""
    types, original = [], propagation._nested

    def noted(walker, basis, step, inputs):
        types.append(step.node.type)
        return original(walker, basis, step, inputs)

    with mock.patch.object(propagation, "_nested", noted):
        yield types
