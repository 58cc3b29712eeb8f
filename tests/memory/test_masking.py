"""Leaving out what a mask hides: the plain results with less work, and near misses with all."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from mixedgrad._memory.tiling import masking
from tests.memory import test_memory_budget
from tests.memory.reading import live_ops
from tests.memory.test_tiling import both_ways, check
from tests.support import normal

LENGTH = 211
WHOLE = 2 * LENGTH**2
SOURCES = [normal(2, LENGTH, 4, seed=seed) for seed in range(3)]


def rows():
    return tf.range(LENGTH)[:, None]


def columns():
    return tf.range(LENGTH)


def real(query):
    """Left padding, which only a run can know. The first rows of one example see nothing."""
    return columns() >= tf.cast(tf.abs(query[:, :1, :1]) * 0 + [[[0]], [[50]]], tf.int32)


def once(scores, mask, hiding=-1e9):
    return tf.nn.softmax(tf.where(mask, scores, hiding))


def twice(scores, mask):
    return tf.where(mask, once(scores, mask), 0.0)


def dropped(weights):
    return tf.nn.experimental.stateless_dropout(weights, 0.3, [1, 2])


CROPPED = {
    "causal": lambda s, q: once(s, rows() >= columns()),
    "a constant": lambda s, q: once(s, np.tri(LENGTH, dtype=bool)),
    "band_part": lambda s, q: once(s, tf.linalg.band_part(tf.ones(s.shape[1:], bool), -1, 0)),
    "inverted": lambda s, q: tf.nn.softmax(tf.where(rows() < columns(), -np.inf, s)),
    "padded": lambda s, q: twice(s, (rows() >= columns()) & real(q)),
    "a window": lambda s, q: twice(s, tf.abs(rows() - columns()) < 9),
    "looking ahead": lambda s, q: twice(s, rows() + 30 < columns()),
    "dropout": lambda s, q: dropped(twice(s, rows() >= columns())),
    "no softmax": lambda s, q: tf.where(rows() >= columns(), tf.tanh(s), 0.0),
}
NEAR_MISSES = {
    "rows that see nothing": lambda s, q: once(s, (rows() >= columns()) & real(q)),
    "an empty first row": lambda s, q: once(s, rows() > columns()),
    "a weak mask": lambda s, q: once(s, rows() >= columns(), -3.0),
    "scores as low as the mask": lambda s, q: once(s - 1e4, rows() >= columns(), -1e4),
    "a prefix from the data": lambda s, q: twice(s, (rows() >= columns()) | real(q)),
    "the last column": lambda s, q: twice(s, (rows() >= columns()) | (columns() >= LENGTH - 1)),
    "an overflow": lambda s, q: twice(s, tf.cast(rows() - columns(), tf.int8) >= 0),
    "smoothed": lambda s, q: twice(s, rows() >= columns()) + 0.01,
    "not zero": lambda s, q: tf.where(rows() >= columns(), tf.tanh(s), 0.1),
    "a running sum": lambda s, q: tf.cumsum(twice(s, rows() >= columns()), -1) / 9,
    "another example's mask": lambda s, q: tf.where(
        mask := (rows() >= columns()) & real(q), tf.reverse(once(s, mask), [0]), 0.0
    ),
    "a blind row's weights": lambda s, q: (
        twice(s, mask := (rows() >= columns()) & real(q))
        + tf.reduce_sum(once(s, mask) ** 2, -1, keepdims=True)
    ),
    "padding that is added": lambda s, q: once(
        s - 1e9 * tf.cast(~real(q), tf.float32), rows() >= columns()
    ),
    "padding in a second mask": lambda s, q: once(tf.where(real(q), s, -1e9), rows() >= columns()),
    "a softmax over another axis": lambda s, q: tf.transpose(
        once(tf.transpose(s, [1, 2, 0]), (rows() >= columns())[..., None]), [2, 0, 1]
    ),
    "a second softmax": lambda s, q: tf.nn.softmax(twice(s, rows() >= columns())),
}


def attention(weigh):
    def function(query, key, value):
        weights = weigh(tf.matmul(query, key, transpose_b=True) / 2, query)
        return tf.reduce_sum(tf.sin(weights @ value) ** 2)

    return function


def widths(graph):
    """Of the products that give scores."""
    products = (op.outputs[0].shape for op in live_ops(graph) if "MatMul" in op.type)
    return {shape[-1] for shape in products if shape[-1] > 4}


@pytest.mark.each_once
@both_ways
@pytest.mark.parametrize("name", CROPPED)
def test_hidden_columns_are_left_out(name, jit_compile):
    graph = check(attention(CROPPED[name]), SOURCES, jit_compile=jit_compile, whole=WHOLE)
    assert np.mean([*widths(graph)]) < 0.7 * LENGTH


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_get_the_plain_results(name):
    graph = check(attention(NEAR_MISSES[name]), SOURCES, jit_compile=False, whole=WHOLE)
    assert LENGTH in widths(graph)


def test_a_bad_value_is_still_seen_by_the_rows_that_may_see_it():
    tiled = mg.function(attention(CROPPED["causal"]), memory_budget=WHOLE)
    bad = tf.tensor_scatter_nd_update(SOURCES[2], [[1, LENGTH - 1, 0]], [np.nan])
    assert np.isfinite(tiled(*SOURCES))
    assert np.isnan(tiled(*SOURCES[:2], bad))


@pytest.mark.skipif(keras.__version__.startswith("3.10."), reason="Its softmax adds the mask.")
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_keras_attention_is_cropped_where_its_mask_is_strong_enough(policy, monkeypatch):
    """In float16 it hides with -3e4, which a real score can reach."""
    loops, crop = [], masking.crop
    monkeypatch.setattr(masking, "crop", lambda each, ways: (loops.extend(each), crop(each, ways)))
    test_memory_budget.compare(
        lambda: test_memory_budget.decoder(policy, dropout=0.1),
        lambda model: test_memory_budget.fit(model, test_memory_budget.text(1, 301), batch_size=1),
        test_memory_budget.LIMITS[policy],
        budget="600kB",
        jit_compile=True,
    )
    with_softmax = [loop for loop in loops if any(t.op.type == "Softmax" for t in loop.body)]
    assert len(with_softmax) >= 2
    assert {bool(loop.crop) for loop in with_softmax} == {policy == "mixed_bfloat16"}
