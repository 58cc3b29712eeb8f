"""The record: its layers, its replay, and the work that it does for each call."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from mixedgrad._record import graph_nodes, snapshot
from mixedgrad._record.evaluator import replay
from mixedgrad._record.record import Record
from mixedgrad._tape import listening
from mixedgrad._tape.gradient_tape import record_of
from mixedgrad._tape.walk import Walk
from tests.support import assert_close, normal

layers = keras.layers


def replayed(function, x, new):
    """`function(x)`, and its result when the record is run again on `new`."""
    record = Record(Walk(), replayable=True)
    with listening.recording(record):
        record.watch(x)
        y = function(x)
    key = record.snapshot().key
    return y, replay(record.all_nodes(), {key(x): new})[key(y)]


def test_a_node_knows_the_innermost_layer_that_made_it(run):
    dense, pool = layers.Dense(2), layers.GlobalAveragePooling1D(dtype="mixed_float16")
    model, seen = keras.Sequential([keras.Input((3, 2)), dense, pool]), {}

    def program(x):
        with mg.GradientTape() as tape:
            tf.sin(model(x))
        seen.update((node.type, node.layer) for node in record_of(tape).snapshot().nodes)

    run(program, normal(1, 3, 2))
    assert (seen["BiasAdd"], seen["Sin"]) == (dense, None)
    assert next(seen[name] for name in ("Mean", "Call", "PartitionedCall") if name in seen) is pool


def test_a_replay_follows_masks_calls_and_custom_gradients(run):
    called = tf.function(lambda x: tf.cumsum(x) * 2, autograph=False)
    doubled = tf.custom_gradient(lambda x: (2 * x, lambda dy: dy))

    def function(x):
        x = tf.where(x > 0, tf.nn.silu(x), tf.stop_gradient(x) * 3)
        return tf.cond(tf.size(x) > 1, lambda: called(doubled(x)), lambda: x)

    x = normal(5)
    assert_close(run(lambda x: replayed(function, x, -x)[1], x), function(-x))


def test_a_replay_draws_nothing_and_writes_nothing_again(run):
    norm, dropout, scale = (
        layers.BatchNormalization(momentum=0.5),
        layers.Dropout(0.5),
        tf.Variable(2.0),
    )
    norm.build((4, 3))

    def function(x):
        norm(x, training=True)
        y = dropout(x, training=True) * scale * tf.random.uniform([4, 3], 1, 2)
        scale.assign(0)
        return y

    first, again = run(lambda x: replayed(function, x, 3 * x), tf.ones([4, 3]))
    assert np.any(first)
    assert_close([again, norm.moving_mean], [3 * first, np.full(3, 0.5)])


def test_a_replay_refuses_a_stateful_op_on_changed_inputs(run_without_xla):
    with pytest.raises(ValueError, match=r"same result twice\. Received: RandomShuffle"):
        run_without_xla(
            lambda x: replayed(lambda x: tf.raw_ops.RandomShuffle(value=x), x, -x), normal(3)
        )


@pytest.mark.parametrize("inside", [False, True])
def test_many_calls_on_one_tape_read_and_prune_each_op_once(run_without_xla, monkeypatch, inside):
    work, prune, node_of = [], snapshot.prune, graph_nodes.node_of
    monkeypatch.setattr(graph_nodes, "node_of", lambda *args: work.append(1) or node_of(*args))
    monkeypatch.setattr(
        snapshot, "prune", lambda nodes, *ends: prune([work.append(1) or n for n in nodes], *ends)
    )

    def program(x, count):
        with mg.GradientTape(persistent=True) as tape:
            tape.watch(x)
            ys = [tf.sin(x * float(i)) for i in range(count)]
            if inside:
                return [tape.gradient(y, x) for y in ys]
        return [tape.gradient(y, x) for y in ys]

    counts = []
    for count in (5, 50):
        work.clear()
        assert_close(
            run_without_xla(lambda x, n=count: program(x, n), tf.zeros([])), list(range(count))
        )
        counts.append(len(work))
    assert counts[1] <= 12 * counts[0]


def test_watching_a_result_later_keeps_its_earlier_uses(run):
    def program(x):
        with mg.GradientTape() as tape:
            tape.watch(x)
            y = x * x
            z = tf.sin(y)
            tape.watch(y)
        return tape.gradient(z, [x, y])

    assert_close(run(program, tf.constant(2.0)), [4 * np.cos(4), np.cos(4)])
