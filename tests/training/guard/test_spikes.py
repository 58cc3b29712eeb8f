"""`spike_factor`."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import mixedgrad as mg
from tests.support import assert_close, mlp
from tests.training import steps
from tests.training.models import assert_same, batches, fit, poisoned, skipping, state

CLEAN = [(x, y[:, None].astype("float32")) for x, y in batches(24)]
OUTLIER = CLEAN[0][0], np.where(np.arange(16)[:, None], CLEAN[0][1], 1e5).astype("float32")
DIRTY = [*CLEAN[:15], OUTLIER, *CLEAN[15:]]


def guarded(inner=None, **options):
    return mg.LossScaleOptimizer(inner or keras.optimizers.SGD(0.01), spike_factor=10, **options)


def regression(policy, optimizer, **options):
    keras.utils.set_random_seed(0)
    model = mg.attach(mlp(64, 8, 1, dtype=policy))
    model.compile(optimizer, "mse", **options)
    return model


@pytest.mark.each_once
@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("float32", {"run_eagerly": True}),
        ("mixed_float16", {"jit_compile": True}),
        ("mixed_bfloat16", {"steps_per_execution": 5}),
    ],
)
@pytest.mark.parametrize("accumulation", [None, 2])
def test_one_wild_label_leaves_no_trace_and_the_scale_as_it_was(policy, options, accumulation):
    def train(pairs):
        inner = keras.optimizers.SGD(0.01, 0.9, gradient_accumulation_steps=accumulation)
        model = regression(policy, guarded(inner, initial_scale=2**8), **options)
        history = fit(model, pairs)
        return history, [*state(model), model.optimizer.recent_norms.numpy()]

    with skipping("spike"):
        history, ours = train(DIRTY)
    expected_history, expected = train(CLEAN)
    assert_same(ours, expected)
    assert history == expected_history | {"skipped_steps": [1], "loss_scale": [2**8]}


def test_without_the_factor_that_label_ruins_the_run():
    model = regression("float32", mg.LossScaleOptimizer(keras.optimizers.SGD(0.01)))
    history = fit(model, DIRTY)
    assert (history["skipped_steps"], "gradient_norm" in history) == ([0], False)
    assert model.evaluate(*CLEAN[0], verbose=0) > 1e3


def test_the_logged_norm_is_the_unscaled_global_norm():
    model, (x, y) = regression("float32", guarded()), CLEAN[0]
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    norm = tf.linalg.global_norm(tape.gradient(loss, model.trainable_weights))
    assert_close(fit(model, CLEAN[:1])["gradient_norm"], [norm])


def skips(norms, run=lambda function, *args: function(*args), **options):
    """Which of these steps are skipped, in a custom loop."""
    optimizer, w = guarded(initial_scale=1, dynamic=False, **options), keras.Variable(0.0)
    optimizer.build([w])

    def step(_, norm):
        optimizer.apply([norm], [w])
        return optimizer.consecutive_skips.value > 0

    scan = tf.function(lambda norms: tf.scan(step, norms, False), autograph=False)
    return np.flatnonzero(run(scan, tf.constant(norms, "float32"))).tolist()


def test_the_limit_is_the_factor_times_the_typical_norm(run):
    assert skips([2] * 50 + [19, 2, 21, 2], run) == [52]


@pytest.mark.parametrize(
    ("norms", "expected"),
    [
        pytest.param([10.0**i for i in range(-8, 1)] + [1] * 9, [], id="a steep start"),
        pytest.param([0] * 30 + [1] * 30, [], id="no gradient at first"),
        pytest.param([1] * 20 + [0] * 200 + [1, 99], [221], id="no gradient for a while"),
        pytest.param(np.geomspace(1e-6, 1, 200), [], id="steady growth"),
        pytest.param([1, 1e9] + [1] * 10 + [99], [12], id="a spike during the warm-up"),
        pytest.param([1] * 20 + [1e5] * 15 + [1], range(20, 35), id="a bad stretch"),
        pytest.param([1] * 20 + [1e3] * 40 + [1e5], [*range(20, 32), 60], id="a lasting rise"),
        pytest.param([1e3] * 20 + [1] * 100 + [99], [120], id="a lasting fall"),
        pytest.param([1] * 20 + [np.nan] * 30 + [99], range(20, 51), id="NaN is no evidence"),
    ],
)
def test_what_is_skipped(norms, expected):
    assert skips(norms) == list(expected)


@pytest.mark.parametrize("seed", range(4))
def test_a_lasting_change_of_any_size_and_pattern_costs_few_steps(seed):
    random = np.random.default_rng(seed)
    norms, changed = np.exp(random.normal(0, 0.5, 400)), random.random(400) < random.uniform(0.5, 1)
    norms[100:] *= np.where(changed[100:], 10 ** random.uniform(2, 12), 1)
    assert 0 < len(skips(norms)) < 40


class Weighted(steps.Supervised):
    """A label of 10 or more is a wild one, which multiplies the loss."""

    def loss_on(self, x, y):
        return super().loss_on(x, y % 10) * tf.cast(1 + 10 * (y[-1] // 10), "float32")


def weighted(cls, **options):
    optimizer = lambda: guarded(keras.optimizers.SGD(1e-5), **options)
    return mg.attach(steps.built(type("Model", (cls, Weighted), {}), "mixed_float16", optimizer))


def wild(batch):
    return batch[0], batch[1] + 1000 * (np.arange(16) == 15)


@pytest.mark.parametrize("cls", [steps.SharpnessAware, steps.Twice, steps.Accumulation])
def test_a_lasting_change_neither_stalls_nor_raises(cls):
    model = weighted(cls, max_consecutive_skips=5)
    with skipping("spike"):
        history = fit(model, [*batches(24), *map(wild, batches(60))])
    assert 5 < history["skipped_steps"][0] < 30
    assert (history["loss_scale"], model.optimizer.consecutive_skips.numpy()) == ([2**15], 0)


def test_a_spike_in_sums_that_a_step_keeps_by_hand_is_dropped_with_them():
    def train(extra):
        model, clean = weighted(steps.Accumulation), batches(30)
        with skipping("spike") if extra else contextlib.nullcontext():
            history = fit(model, [*clean[:24], *extra, *clean[24:]])
        return history["skipped_steps"], model.get_weights()

    first, second = batches(2)
    skipped, ours = train([wild(first), second, second])
    assert skipped == [1]
    assert_close(ours, train([])[1], rtol=0, atol=1e-5)  # The spike would move them by 1e-3.


def test_one_optimizers_spike_takes_back_the_others_update_and_lowers_no_scale():
    def train(pairs):
        model = mg.attach(steps.built(steps.GAN, "mixed_float16", guarded))
        history = fit(model, pairs)
        return history["loss_scale"], steps.everything(model)

    with skipping("spike"):
        scale, ours = train([*CLEAN[:15], poisoned(CLEAN[0], 6e4), *CLEAN[15:]])
    assert scale == [2**15]
    assert_same(ours, train(CLEAN)[1])


@pytest.mark.parametrize("factor", [1, 0, -3, np.inf, np.nan, "10", True])
def test_a_factor_that_makes_no_sense_is_refused(factor):
    with pytest.raises(ValueError, match="Received: spike_factor="):
        mg.LossScaleOptimizer(keras.optimizers.SGD(), spike_factor=factor)
