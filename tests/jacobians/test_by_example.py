"""A batch's Jacobian by the weights, against the stock tape's loop."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from mixedgrad._jacobians.by_example import rows_of
from mixedgrad._jacobians.linearization import Linearization
from mixedgrad._sources import Structure
from mixedgrad._tape.gradient_tape import record_of
from tests.support import STOCK_TAPE, assert_close, mlp, normal


def stack(shape, *parts):
    return keras.Sequential([keras.Input(shape), *parts]), normal(4, *shape)


def wrapped(wrap):
    return lambda: stack((2,), wrap(mlp(2, 4, 4, 2)))


def attention():
    x = keras.Input((4, 4))
    y = layers.MultiHeadAttention(2, 2)(*[layers.LayerNormalization()(x)] * 2)
    return keras.Model(x, layers.GlobalAveragePooling1D()(x + y)), normal(4, 4, 4)


def after(change):
    """The batch is as long as the layers are wide, so that no axis can be told by its length."""
    return lambda: stack(
        (4,), layers.Dense(4, "tanh"), layers.Lambda(change, (4,)), layers.Dense(2)
    )


APART = {
    "dense": lambda: stack((4,), layers.Dense(4, "gelu"), layers.Dropout(0.5), layers.Dense(4)),
    "laplacian": wrapped(lambda u: mg.layers.Derivative(u, "laplacian")),
    "jacobian": wrapped(mg.layers.Derivative),
    "third derivative": wrapped(lambda u: mg.layers.Partials(u, [(0, 0, 1)])),
    "convolution": lambda: stack(
        (4, 4, 1), layers.Conv2D(2, 2, activation="tanh"), layers.MaxPool2D(), layers.Flatten()
    ),
    "attention": attention,
    "embedding": lambda: (
        keras.Sequential([keras.Input((2,), dtype="int32"), layers.Embedding(4, 4)]),
        tf.constant([[0, 1], [1, 1], [3, 0], [2, 2]]),
    ),
}
NEAR_MISSES = {
    "batch norm": lambda: stack((4,), layers.Dense(4), layers.BatchNormalization()),
    "transposed": after(tf.transpose),
    "plus its transpose": after(lambda h: h + tf.transpose(h)),
    "times itself": after(lambda h: h @ h),
    "less the first": after(lambda h: h - h[0]),
    "reversed": after(lambda h: h[::-1]),
    "rolled": after(lambda h: tf.roll(h, 1, 0)),
    "softmax over the batch": after(lambda h: tf.nn.softmax(h, 0)),
    "running sum": after(tf.cumsum),
    "folded": after(lambda h: tf.reshape(tf.transpose(tf.reshape(h, [2, 8])), [4, 4])),
    "halves swapped": after(lambda h: tf.concat(tf.split(h, 2)[::-1], 0)),
    "recurrent": lambda: stack((3, 2), layers.SimpleRNN(2)),
}


def ours(function, sources):
    """The matrix, and the types of the ops at which examples need the whole batch."""
    with mg.GradientTape(persistent=True) as tape:
        y = function()
    targets = Structure(y, "target").leaves
    linear = Linearization.of(record_of(tape), targets, Structure(sources).leaves)
    pieces = rows_of(linear)
    blocks = [tf.stack([x.block(j, 2**20) for j in range(x.columns)], 1) for x in pieces]
    masked = {key for each in pieces for key in each.masked}
    slow = {node.type for node, _ in linear.steps if masked & set(node.output_keys)}
    return tf.concat([tf.reshape(each, [-1, each.shape[-1]]) for each in blocks], 0), slow


def stock(function, sources):
    with STOCK_TAPE(persistent=True) as tape:
        ys = tf.unstack(tf.concat([tf.reshape(y, [-1]) for y in tf.nest.flatten(function())], 0))
    stored = [each.value for each in sources]
    rows = (tape.gradient(y, stored, unconnected_gradients="zero") for y in ys)
    return np.array([tf.concat([tf.reshape(g, [-1]) for g in row], 0) for row in rows])


def check(make, run):
    model, x = make()
    function, slow = lambda: model(x, training=True), set()
    sources, before = model.trainable_weights, [each.numpy() for each in model.variables]
    expected = stock(function, sources)
    for variable, value in zip(model.variables, before, strict=True):
        variable.assign(value)

    def matrix():
        found, types = ours(function, sources)
        slow.update(types)
        return found

    assert_close(run(matrix), expected, 1e-4, 2e-5)
    return slow


@pytest.mark.core
@pytest.mark.parametrize("name", APART)
def test_examples_that_stay_apart_share_one_pass(name):
    assert not check(APART[name], lambda f: tf.function(f, autograph=False)())


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_examples_that_interact_are_right(name):
    check(NEAR_MISSES[name], lambda f: tf.function(f, autograph=False)())


@pytest.mark.each_once
@pytest.mark.parametrize("make", [APART["laplacian"], NEAR_MISSES["batch norm"]])
def test_in_each_way_of_running(make, run):
    check(make, run)


def test_residuals_that_were_flattened_and_joined_are_taken_apart():
    model, x = mlp(2, 4, 2), normal(5, 2)
    function = lambda: tf.concat([tf.reshape(model(x), [-1]), model(x[:3] * 2)[:, 0]], 0)
    matrix, slow = ours(function, model.weights)
    assert_close(matrix, stock(function, model.weights))
    assert not slow


def test_the_slow_way_says_why_on_a_large_batch():
    w, x = tf.Variable(2.0), normal(256)
    with pytest.warns(UserWarning, match="may interact at Cumsum"):
        matrix, _ = ours(lambda: tf.cumsum(w * x), [w])
    assert_close(matrix[:, 0], np.cumsum(x), 0, 1e-4)
