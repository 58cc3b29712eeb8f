"""Under XLA, weights of one shape share a trace of Adam's formula."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import assert_close, normal, values
from tests.training.optimizer.test_conditional import bits, compiled_update, wrapped

pytestmark = pytest.mark.core

optimizers = keras.optimizers
SHAPES = [(3, 2), (2,), (3, 2), (2,), (3, 2), (3, 2), (2,), (4,)]


def weights(dtype="float32"):
    return [
        keras.Variable(normal(*shape, seed=i), dtype=dtype, name=f"w{i}")
        for i, shape in enumerate(SHAPES)
    ]


def gradients(step):
    grads = [normal(*shape, seed=100 * step + i) for i, shape in enumerate(SHAPES)]
    grads[2] = tf.IndexedSlices(grads[2][:2], tf.constant([2, 0]), tf.constant([3, 2]))
    return grads


def formulas_in(update):
    """Each traced copy of Adam's formula takes two square roots."""
    graph = update.get_concrete_function(gradients(0)).graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return sum(node.op == "Sqrt" for node in nodes) // 2


def excluding():
    optimizer = optimizers.AdamW(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["w4"])
    return optimizer


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.Adam(0.1, amsgrad=True),
        excluding,
        lambda: optimizers.Adam(
            optimizers.schedules.CosineDecay(0.1, 4), gradient_accumulation_steps=2, use_ema=True
        ),
    ],
)
def test_each_weight_gets_its_own_update_and_a_bad_step_none(make):
    ours, theirs, optimizer, stock = weights(), weights(), wrapped(make()), make()
    update = compiled_update(optimizer, ours)
    assert formulas_in(update) <= 4
    for step in range(1, 5):
        before = bits([*ours, *optimizer.inner_optimizer.variables])
        update([*gradients(step)[:-1], tf.fill([4], np.nan)])
        assert bits([*ours, *optimizer.inner_optimizer.variables]) == before
        update(gradients(step))
        stock.apply(gradients(step), theirs)
    assert_close(values(ours), values(theirs))
    assert_close(values(optimizer.inner_optimizer.variables), values(stock.variables))


def test_half_weights_are_updated_through_their_own_masters():
    ours, optimizer, stock = (
        weights("bfloat16"),
        wrapped(optimizers.Adam(0.1)),
        optimizers.Adam(0.1),
    )
    theirs = [keras.Variable(tf.cast(each, tf.float32)) for each in ours]
    compiled_update(optimizer, ours)(gradients(1))
    stock.apply(gradients(1), theirs)
    assert_close(values(ours), values(theirs), rtol=2**-8)


class ByName(optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate * ("w4" not in variable.name))


@pytest.mark.parametrize("way", ["subclass", "patched"])
def test_a_formula_that_tells_weights_apart_is_traced_for_each(way, monkeypatch):
    if way == "patched":
        original = optimizers.Adam.update_step
        by_name = lambda self, g, v, rate: original(self, g, v, rate * ("w4" not in v.name))
        monkeypatch.setattr(optimizers.Adam, "update_step", by_name)
    ours = weights()
    compiled_update(wrapped((ByName if way == "subclass" else optimizers.Adam)(0.1)), ours)(
        gradients(1)
    )
    moved = [a != b for a, b in zip(bits(ours), bits(weights()), strict=True)]
    assert moved == [index != 4 for index in range(len(SHAPES))]
