import copy
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe

import mixedgrad as mg
from tests.support import STOCK_TAPE, assert_close, digits, mlp, values
from tests.training.models import (
    assert_same,
    attached,
    batches,
    classifier,
    compiled,
    fit,
    poisoned,
    skipping,
    state,
)

MODES = [{"run_eagerly": True}, {}, {"steps_per_execution": 3}, {"jit_compile": True}]
every_mode = pytest.mark.parametrize("mode", MODES, ids=str)


@pytest.mark.core
@pytest.mark.quick
@every_mode
def test_float32_fit_gives_the_stock_weights_and_logs_without_the_stock_tape(mode, monkeypatch):
    x, y = digits(100)

    def train(model):
        compiled(model, keras.optimizers.SGD(0.1, 0.9), **mode)
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        options = {
            "sample_weight": np.linspace(0.5, 2, 100),
            "validation_data": (x, y),
            "callbacks": [halve],
        }
        history = model.fit(x, y, 16, 2, verbose=0, shuffle=False, **options).history
        return model.get_weights(), history

    expected = train(classifier(dropout=0.25))
    monkeypatch.setattr(pywrap_tfe, "TFE_Py_TapeSetNew", None)
    ours = train(mg.attach(classifier(dropout=0.25)))
    assert ours[1].pop("skipped_steps") == [0, 0]
    assert list(ours[1]) == list(expected[1])
    assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    assert tf.GradientTape is STOCK_TAPE


@pytest.mark.each_once
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float16"])
@pytest.mark.parametrize("when", ["before compile", "after compile", "after fit"])
def test_a_half_policy_brings_our_optimizer_and_keeps_its_progress(policy, when):
    model = classifier(policy)
    compiled(
        mg.attach(model) if when == "before compile" else model, keras.optimizers.SGD(0.1, 0.9)
    )
    if when == "after fit":
        model.get_layer("hidden").kernel.regularizer = None  # Stock Keras fails on it in float16.
        fit(model, batches(2))
    assert (model if when == "before compile" else mg.attach(model)) is model
    history = fit(model, batches(6), epochs=3)
    assert type(model.optimizer) is mg.LossScaleOptimizer
    assert int(model.optimizer.iterations.numpy()) + history["skipped_steps"][-1] == 18 + 2 * (
        when == "after fit"
    )
    assert history["loss"][-1] < 0.7 * history["loss"][0]
    assert history["loss_scale"][-1] == model.optimizer.dynamic_scale.numpy()


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_declining_auto_scale_loss_is_respected(policy):
    assert (
        type(compiled(mg.attach(classifier(policy)), auto_scale_loss=False).optimizer)
        is keras.optimizers.Adam
    )


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.optimizer.scale_loss(tf.reduce_mean(self(data[0]) ** 2))
        other = threading.Thread(target=lambda: seen.append(type(tf.GradientTape())))
        seen = [type(tape)]
        other.start()
        other.join()
        self.seen = tuple(cls.__module__.split(".")[0] for cls in seen)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"own": loss}


def own_step_model():
    model = OwnStep([keras.Input((64,)), keras.layers.Dense(2)])
    model.compile("sgd")
    return model


def test_a_models_own_step_runs_on_our_tape_and_other_threads_do_not():
    model = own_step_model()
    fit(model, batches(1))
    assert "own" in fit(mg.attach(model), batches(1))
    assert tuple(model.seen) == ("mixedgrad", "tensorflow")


@pytest.mark.core
def test_install_covers_every_model_and_thread_until_it_ends():
    model = own_step_model()
    fit(model, batches(1))
    methods = dict(vars(keras.Model.__mro__[1]))
    with mg.install():
        with mg.install():
            assert isinstance(tf.autodiff.GradientTape(), mg.GradientTape)
        fit(model, batches(1))
        assert tuple(model.seen) == ("mixedgrad", "mixedgrad")
        assert type(compiled(classifier("mixed_bfloat16")).optimizer) is mg.LossScaleOptimizer
    fit(model, batches(1))
    assert tuple(model.seen) == ("tensorflow", "tensorflow")
    assert (tf.GradientTape, dict(vars(keras.Model.__mro__[1]))) == (STOCK_TAPE, methods)


def test_a_copy_of_an_attached_model_trains_itself():
    model = attached("float32")
    fit(model, batches(1))
    before, twin = model.get_weights(), copy.deepcopy(model)
    fit(twin, batches(2))
    assert_same(model.get_weights(), before)
    assert (twin.get_weights()[0] != before[0]).any()


BAD = [
    ("mixed_float16", np.nan),
    pytest.param("mixed_float16", np.inf, marks=pytest.mark.cells),
    pytest.param("mixed_float16", 6e4, marks=pytest.mark.cells),
    pytest.param("mixed_bfloat16", np.nan, marks=pytest.mark.cells),
    pytest.param("mixed_bfloat16", 1e20, marks=pytest.mark.cells),
]


@pytest.mark.each_once
@every_mode
@pytest.mark.parametrize(("policy", "value"), BAD)
def test_skipped_steps_leave_no_trace(policy, value, mode):
    def train(pairs):
        inner = keras.optimizers.Adam(0.01, use_ema=True, gradient_accumulation_steps=2)
        model = compiled(mg.attach(classifier(policy, dropout=0.25)), inner, **mode)
        return fit(model, pairs), state(model)

    clean = batches(4)
    bad = poisoned(clean[0], value)
    with skipping("(the loss|inf or NaN in)"):
        history, ours = train([bad, *clean[:3], bad, clean[3], bad])
    expected_history, expected = train(clean)
    assert_same(ours, expected)
    assert (history["skipped_steps"], expected_history["skipped_steps"]) == ([3], [0])
    assert (history["loss"], history["accuracy"]) == (
        expected_history["loss"],
        expected_history["accuracy"],
    )


@pytest.mark.core
def test_fit_gives_up_after_too_many_skips_with_the_model_intact():
    clean = batches(2)
    bad = poisoned(clean[0], np.nan)
    model = attached(
        optimizer=mg.LossScaleOptimizer(keras.optimizers.Adam(), max_consecutive_skips=5)
    )
    with skipping():
        fit(model, [clean[0], *[bad] * 4, clean[1]])
    before = model.get_weights()
    with pytest.raises(FloatingPointError, match=r"5 in a row.*Likely causes.*mixedgrad.stabilize"):
        fit(model, [bad] * 20)
    assert_same(model.get_weights(), before)
    assert model.optimizer.skipped_steps.numpy() == 9
    model.optimizer.max_consecutive_skips = None
    assert fit(model, [*[bad] * 200, clean[0]])["loss_scale"] == [1]
    assert model.optimizer.iterations.numpy() == 3


class TwoOptimizers(keras.Model):
    """Like a GAN: the second loss can go wrong after the first update has been made."""

    def __init__(self):
        super().__init__()
        self.parts = [mlp(64, 2, dtype="mixed_float16") for _ in range(2)]
        self.optimizers = [mg.LossScaleOptimizer(keras.optimizers.Adam(0.01)) for _ in range(2)]
        self.built = True

    def train_step(self, data):
        for part, optimizer, x in zip(
            self.parts, self.optimizers, (data[0][:1], data[0]), strict=True
        ):
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(tf.reduce_mean(part(x) ** 2))
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {}


@pytest.mark.core
def test_two_optimizers_skip_together():
    def train(pairs):
        keras.utils.set_random_seed(0)
        model = mg.attach(TwoOptimizers())
        model.compile(optimizer=None)
        history = fit(model, pairs)
        slots = [v for each in model.optimizers for v in each.inner_optimizer.variables]
        return history["skipped_steps"], values([*model.weights, *slots])

    clean = batches(3)
    with skipping():
        skipped, ours = train([poisoned(clean[0], np.nan), *clean])
    assert skipped == [1]
    assert_same(ours, train(clean)[1])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_fit_says_why_a_weight_gets_no_gradient():
    stop = keras.layers.Lambda(tf.stop_gradient)
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(2, name="cut"), stop, keras.layers.Dense(10)]
    )
    with pytest.warns(UserWarning, match=r"cut/kernel: .*StopGradient"):
        fit(compiled(mg.attach(model)), batches(1))


def test_attach_needs_a_model():
    with pytest.raises(TypeError, match="Received: Dense"):
        mg.attach(keras.layers.Dense(1))
