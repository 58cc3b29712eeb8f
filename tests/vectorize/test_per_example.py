"""`per_example_gradients` in chunks, and through random layers. A fallback would warn, and fail."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from mixedgrad._tf import graphs
from tests.support import STOCK_TAPE, assert_close, gradient, normal
from tests.training import models


def noisy():
    keras.utils.set_random_seed(0)
    stack = [
        layers.Dense(16, "tanh"),
        layers.Dropout(0.5),
        layers.GaussianNoise(0.1),
        layers.Dense(2),
    ]
    model = keras.Sequential([keras.Input((4,)), *stack])
    return model, lambda x: tf.square(model(x, training=True))


def by_a_loop(loss, weights, x):
    rows = [
        gradient(lambda *_, row=row: loss(row[None]), *weights, tape=STOCK_TAPE)
        for row in tf.unstack(x)
    ]
    return [tf.stack(each) for each in zip(*rows, strict=True)]


@pytest.mark.each_once
@pytest.mark.slow
@pytest.mark.parametrize("max_bytes", [None, 10_000, 1])
def test_each_example_gets_the_masks_that_a_loop_gives_it(run, max_bytes):
    x, (model, loss), (twin, twins_loss) = normal(7, 4), noisy(), noisy()
    found = run(
        lambda x: mg.per_example_gradients(loss, model.trainable_weights, x, max_bytes=max_bytes), x
    )
    expected = run(lambda x: by_a_loop(twins_loss, [w.value for w in twin.trainable_weights], x), x)
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert_close([v.value for v in model.variables], [v.value for v in twin.variables])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_unknown_batch_size_in_chunks_and_on_a_tape(jit_compile):
    w = tf.Variable([1.0, 2.0])

    @tf.function(
        input_signature=[tf.TensorSpec([None, 2])], jit_compile=jit_compile, autograph=False
    )
    def program(x):
        each = lambda: mg.per_example_gradients(lambda x: (x * w) ** 2, w, x, max_bytes=400)
        return each(), gradient(lambda _: each(), w)

    x = normal(11, 2)
    assert_close(program(x), (2 * x * x * w, tf.reduce_sum(2 * x * x, 0)))


def test_a_chunk_is_as_large_as_the_budget_allows():
    def rows_at_once(max_bytes):
        w = tf.Variable(tf.ones([1000]))
        program = lambda x: mg.per_example_gradients(
            lambda x: tf.sin(x * w), w, x, max_bytes=max_bytes
        )
        graph = tf.function(program, autograph=False).get_concrete_function(normal(64, 1000)).graph
        loops = [graphs.loop_body(op) for op in graph.get_operations() if op.type in graphs.LOOPS]
        (cosine,) = (
            op for each in (graph, *loops) for op in each.get_operations() if op.type == "Cos"
        )
        return cosine.outputs[0].shape[0]

    assert rows_at_once(None) == 64
    assert 1 < rows_at_once(2**19) < rows_at_once(2**20) < 64
    assert rows_at_once(2**20) * 3 * 4000 < 2**20  # The product, its cosine and the gradient.


@pytest.mark.quick
def test_each_kind_of_draw(run_without_xla):
    seeds, generator = keras.random.SeedGenerator(0), tf.random.Generator.from_seed(0)
    draws = (
        lambda: keras.random.normal([], seed=seeds),
        lambda: keras.random.uniform([], seed=seeds),
        lambda: keras.random.truncated_normal([], seed=seeds),
        lambda: keras.random.randint([], 0, 10**6, seed=seeds),
        lambda: generator.uniform_full_int([], tf.int32),
        lambda: tf.random.normal([]),
    )
    w = tf.Variable(tf.ones(len(draws)))
    loss = lambda x: x * w * tf.stack([tf.cast(draw(), "float32") for draw in draws])
    found = run_without_xla(lambda x: mg.per_example_gradients(loss, w, x), tf.ones([8, 1]))
    assert [len(set(column)) for column in found.numpy().T] == [8] * len(draws)


def test_state_that_depends_on_the_example_takes_the_loop():
    total, w, dropout = tf.Variable(0.0), tf.Variable(1.0), layers.Dropout(0.0001)

    def loss(x):
        return w * total.assign_add(dropout(x, training=True)[0])

    with pytest.warns(UserWarning, match="slower loop"):
        assert_close(mg.per_example_gradients(loss, w, tf.ones(3)), [1, 2, 3], rtol=0.001)
    assert int(dropout.seed_generator.state[1]) == 3


def test_an_op_that_cant_be_batched_does_not_advance_the_seeds_twice():
    w, dropout = tf.Variable([[1.0, 2.0, 3.0]]), layers.Dropout(0.5)
    loss = lambda x: tf.pad(dropout(x * w, training=True), [[0, 0], [1, 1]], "REFLECT") ** 2
    with pytest.warns(UserWarning, match="slower loop"):
        mg.per_example_gradients(loss, w, tf.ones([5, 3]))
    assert int(dropout.seed_generator.state[1]) == 5


def test_a_skipped_step_takes_back_the_seeds():
    class ClippedByExample(keras.Sequential):
        def train_step(self, data):
            loss = lambda x: tf.square(self(x, training=True))
            each = mg.per_example_gradients(loss, self.trainable_weights, data[0])
            self.optimizer.apply(
                [tf.reduce_mean(tf.tanh(g), 0) for g in each], self.trainable_weights
            )
            return {}

    keras.config.set_dtype_policy("mixed_bfloat16")
    model = ClippedByExample([keras.Input((64,)), layers.Dropout(0.5), layers.Dense(2)])
    mg.attach(model).compile("sgd")
    (batch,) = models.batches(1)
    with models.skipping("gradient"):
        models.fit(model, [batch, models.poisoned(batch, np.nan)])
    assert int(model.layers[0].seed_generator.state[1]) == 16


@pytest.mark.parametrize("max_bytes", [0, "1GB"])
def test_a_bad_budget_is_refused(max_bytes):
    with pytest.raises(ValueError, match="Received: max_bytes="):
        mg.per_example_gradients(tf.square, [], tf.ones(2), max_bytes=max_bytes)
