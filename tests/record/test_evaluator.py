"""Running ops again, and the test of whether they may be."""

import numpy as np
import pytest
import tensorflow as tf

from mixedgrad._record.evaluator import evaluate, evaluate_graph
from mixedgrad._record.graph_nodes import plain_nodes
from mixedgrad._record.record import Record
from mixedgrad._record.repeating import Purpose, obstacle
from mixedgrad._tape import listening
from mixedgrad._tape.walk import Walk
from mixedgrad._tf.runtime import key_of
from mixedgrad._upstream import upstream
from tests.support import assert_close, normal

pytestmark = pytest.mark.quick


def graph_of(function):
    return tf.function(function, autograph=False).get_concrete_function(normal(5)).graph


def test_traced_ops_run_on_new_inputs_in_another_graph():
    called = tf.function(lambda x: tf.cumsum(x) * 2, autograph=False)
    graph = graph_of(lambda x: called(tf.where(x > 0, tf.nn.silu(x), 3 * x)))
    again = tf.function(lambda x: evaluate_graph(graph, [x])[key_of(graph.outputs[0])])
    x = normal(5, seed=1).numpy()
    assert_close(again(x), 2 * np.cumsum(np.where(x > 0, x / (1 + np.exp(-x)), 3 * x)))


def test_eager_ops_run_on_new_inputs_and_leave_only_what_is_kept():
    x, record = normal(5), Record(Walk())
    record.every_node = []
    with listening.recording(record):
        sine = tf.sin(x)
        y = tf.exp(sine) * sine
    values = evaluate(record.every_node, {key_of(x): -x}, keep={key_of(y)})
    assert_close(values, {key_of(y): -np.exp(-np.sin(x)) * np.sin(x)})


@pytest.mark.parametrize("seed", range(5))
def test_what_has_to_run_comes_after_what_it_reads(seed):
    reads = np.tril(np.random.default_rng(seed).random((30, 30)) < 0.1, -1)
    order = list(upstream([29, 20], lambda i: np.flatnonzero(reads[i]).tolist()))
    reached = np.linalg.inv(np.eye(30) - reads)[[29, 20]].sum(0) > 0.5
    assert sorted(order) == np.flatnonzero(reached).tolist()
    assert not np.triu(reads[np.ix_(order, order)]).any()


def looped(turn):
    return lambda x: tf.while_loop(lambda _: True, lambda x: [turn(x)], [x], maximum_iterations=2)


def test_each_purpose_refuses_what_it_must():
    w, (vectorize, differentiate, recompute) = tf.Variable(1.0), Purpose
    doubled = tf.custom_gradient(lambda x: (2 * x, lambda dy: dy))

    def refused(function, op_type):
        nodes = plain_nodes(op for op in graph_of(function).get_operations() if op_type in op.type)
        assert nodes
        return {purpose for purpose in Purpose if obstacle(nodes, purpose)}

    assert refused(tf.sin, "Sin") == refused(looped(lambda x: x * w), "While") == set()
    assert refused(tf.random.shuffle, "Shuffle") == {vectorize, differentiate, recompute}
    assert refused(looped(lambda x: x * w.assign_add(1.0)), "While") == set(Purpose)
    assert refused(doubled, "IdentityN") == refused(looped(doubled), "While") == {differentiate}
    assert refused(tf.nn.silu, "IdentityN") == set()
    assert refused(tf.floor, "Floor") == refused(lambda x: x * w, "ReadVariable") == {recompute}
    assert refused(lambda x: [looped(lambda x: x * w)(x), w.assign(2.0)], "While") == {recompute}
    assert refused(lambda x: [w.assign(2.0), looped(lambda x: x * w)(x)], "While") == set()
