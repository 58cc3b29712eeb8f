"""The record: its layers, and the work that it does for each call."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from mixedgrad._record import graph_nodes, snapshot
from mixedgrad._tape.gradient_tape import record_of
from tests.support import assert_close, normal

pytestmark = pytest.mark.quick

layers = keras.layers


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
