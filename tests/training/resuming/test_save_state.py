"""`save_state` and `load_state`."""

import json
import pathlib
import zipfile
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mixedgrad as mg
from tests.support import values
from tests.training import steps
from tests.training.models import assert_same, compiled, fit
from tests.training.resuming.runs import DATA, everything, tuned

Adam = keras.optimizers.Adam
RUNS = {
    "LoRA in bfloat16": tuned,
    "LoRA on int8": lambda: tuned("float32", quantized="int8"),
    "float8": lambda: tuned("mixed_float16", lora=False, quantized="float8"),
    "master weights, spikes, and half of an accumulation": lambda: tuned(
        "float16",
        lora=False,
        optimizer=mg.LossScaleOptimizer(
            Adam(0.01, use_ema=True, gradient_accumulation_steps=4), 64, 1, spike_factor=10
        ),
    ),
    "no master weights": lambda: tuned(
        "bfloat16", lora=False, optimizer=mg.LossScaleOptimizer(Adam(), master_weights=False)
    ),
}


def resumed_beside(model, make, path, train=lambda model: fit(model, DATA)):
    train(model)
    mg.save_state(model, path)
    other = make()
    mg.load_state(other, path)
    for each in (model, other):
        train(each)
    return other


@pytest.mark.parametrize("name", RUNS)
def test_the_resumed_run_is_the_unbroken_one(tmp_path, name):
    model = RUNS[name]()
    assert_same(everything(resumed_beside(model, RUNS[name], tmp_path / "run")), everything(model))


def test_under_xla_with_half_kernels_and_on_replicas(tmp_path, strategy):
    def make():
        with strategy.scope():
            model = mg.attach(tuned("mixed_float16"), kernels="emulated")
            return compiled(model, jit_compile=True)

    model = make()
    assert_same(everything(resumed_beside(model, make, tmp_path / "run")), everything(model))


def test_every_optimizer_of_a_gan(tmp_path):
    make = lambda: mg.attach(steps.built(steps.GAN, "mixed_float16"))
    data = [(x, np.eye(10, dtype="float32")[y]) for x, y in DATA]
    model = make()
    other = resumed_beside(model, make, tmp_path / "run", lambda each: fit(each, data))
    assert_same(steps.everything(other), steps.everything(model))


class Distils(keras.Model):
    """Its teacher is frozen, but follows the student. Its noise is from TensorFlow's generator."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = layers.Dense(2), layers.Dense(2, trainable=False)
        self.noise, self.count = tf.random.Generator.from_seed(0), tf.Variable(0, trainable=False)
        self(np.ones([1, 64]))
        self.compile(Adam(0.1))

    def call(self, x):
        return self.student(x) - self.teacher(x)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self(data[0] + self.noise.normal([64])) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.student.weights), self.student.weights)
        for slow, fast in zip(self.teacher.weights, self.student.weights, strict=True):
            slow.assign(0.9 * slow + 0.1 * fast)
        self.count.assign_add(1)
        return {"loss": loss}


def test_what_a_step_changes_is_state_though_it_looks_frozen(tmp_path):
    make = lambda: mg.attach(Distils())
    model = make()
    fit(model, DATA)
    mg.save_state(model, tmp_path / "first")
    between = make()  # Saved again before it has run a step.
    mg.load_state(between, tmp_path / "first")
    mg.save_state(between, tmp_path / "second")
    mg.load_state(last := make(), tmp_path / "second")
    for each in (model, last):
        fit(each, DATA)
    assert_same([*everything(last), last.count], [*everything(model), 4])


def test_nothing_frozen_is_saved_and_other_frozen_weights_get_a_warning(tmp_path):
    model = tuned()
    fit(model, DATA)
    mg.save_state(model, tmp_path / "run")
    with np.load(tmp_path / "run") as members:
        assert {each.shape for each in members.values()}.isdisjoint({(64, 64), (64, 16), (64,)})
    other = tuned()
    kernel = other.get_layer("frozen").kernel
    kernel.assign(kernel * 2)
    with pytest.warns(UserWarning, match="1 frozen weights, such as tuned/frozen/kernel, are not"):
        mg.load_state(other, tmp_path / "run")
    assert_same(values(other.trainable_weights), values(model.trainable_weights))


def test_a_layer_that_keeps_copies_of_its_statistics(tmp_path):
    make = lambda: keras.Sequential([keras.Input((1,)), layers.Normalization()])
    model, other, x = make(), make(), np.array([[1.0], [3.0]])
    model.layers[0].adapt(x)
    mg.save_state(model, tmp_path / "run")
    mg.load_state(other, tmp_path / "run")
    assert_same([other(x)], [[[-1], [1]]])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = tuned(), tmp_path_factory.mktemp("state") / "run.npz"
    fit(model, DATA)
    mg.save_state(model, path)
    return path


def assert_refused(model, path, message):
    before = values(model.variables), values(model.optimizer.variables)
    with pytest.raises(ValueError, match=message):
        mg.load_state(model, path)
    assert_same(values(model.variables), before[0])
    assert_same(values(model.optimizer.variables)[: len(before[1])], before[1])


def test_a_file_that_is_cut_off_or_damaged_changes_nothing(saved, tmp_path):
    whole, model, path = saved.read_bytes(), tuned(), tmp_path / "broken"
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert_refused(model, path, "whole file that save_state wrote.*cut off")
    with np.load(saved) as members:
        inside = whole.index(members["1"].tobytes())
    path.write_bytes(whole[:inside] + bytes([whole[inside] ^ 1]) + whole[inside + 1 :])
    assert_refused(model, path, "damaged")


def test_a_file_of_another_kind_changes_nothing(tmp_path):
    model = tuned()
    model.save(tmp_path / "a.keras")
    model.save_weights(tmp_path / "a.weights.h5")
    np.savez(tmp_path / "a.npz", description=np.arange(3))
    np.save(tmp_path / "a.npy", np.arange(3))
    for path in tmp_path.iterdir():
        assert_refused(model, path, "of another kind.*load_weights")
    with pytest.raises(FileNotFoundError):
        mg.load_state(model, tmp_path / "missing")


def test_a_newer_format_is_refused(tmp_path):
    head = {"format": "mixedgrad state", "format_version": 2}
    np.savez(tmp_path / "new.npz", description=json.dumps(head).encode())
    assert_refused(tuned(), tmp_path / "new.npz", "of format 2. Upgrade")


def changed(change):
    model = tuned()
    change(model)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tuned(lora=False), "lora_kernel_a, which the model lacks"),
        (lambda: tuned(dropout=0), "seed_generator_state, which the model lacks"),
        (lambda: tuned("bfloat16"), r"is float32 \(16,\), where the model's is bfloat16"),
        (
            lambda: tuned("float32"),
            r"of mixedgrad.LossScaleOptimizer\(Adam\), and a model with Adam",
        ),
        (lambda: tuned(optimizer="rmsprop"), "and a model with .*RMSprop"),
        (lambda: tuned(optimizer=Adam(amsgrad=True)), "other options"),
        (
            lambda: changed(lambda m: setattr(m.get_layer("frozen"), "trainable", True)),
            "without tuned/frozen/kernel, which training changes",
        ),
        (
            lambda: changed(lambda m: setattr(m.get_layer("logits"), "trainable", False)),
            "tuned/logits/kernel is trainable, and a model in which it is frozen",
        ),
        (
            lambda: changed(lambda m: m.optimizer.build(m.trainable_weights[::-1])),
            "updates other weights",
        ),
    ],
)
def test_a_file_of_another_run_changes_nothing(saved, make, message):
    assert_refused(make(), saved, f"as it was saved.*{message}")


def test_a_write_that_fails_leaves_the_last_good_file(saved, tmp_path):
    path = tmp_path / "run.npz"
    path.write_bytes(saved.read_bytes())
    full = OSError("No space left on device")
    with (
        mock.patch.object(zipfile.ZipFile, "open", side_effect=full),
        pytest.raises(OSError, match="space"),
    ):
        mg.save_state(tuned(), path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], saved.read_bytes())


def test_a_model_that_is_not_built_is_refused(tmp_path):
    for function in (mg.save_state, mg.load_state):
        with pytest.raises(ValueError, match="needs a built Keras model"):
            function(keras.Sequential([layers.Dense(1)]), tmp_path / "run")


def test_a_remote_path_is_refused_and_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for function in (mg.save_state, mg.load_state):
        with pytest.raises(ValueError, match=r"needs a local path\. Received: ram://runs/a"):
            function(keras.Sequential([keras.Input((1,)), layers.Dense(1)]), "ram://runs/a")
    assert not list(tmp_path.iterdir())


def test_a_file_of_the_first_format_opens_whole():
    """Written with Keras 3.10. Never regenerate it: add a new one beside it."""
    folder, model = pathlib.Path(__file__).parents[1] / "saved", tuned()
    mg.load_state(model, folder / "state1.npz")
    state = [each for each in model.variables if each.shape[-1] != 64 and each.shape != (64, 16)]
    found = [np.asarray(each.numpy(), "float64") for each in (*state, *model.optimizer.variables)]
    assert_same(found, np.load(folder / "state1.expected.npz").values())


@pytest.mark.finetune
@pytest.mark.filterwarnings("ignore:.*does not support masking", "ignore:`build..` was called")
def test_distilgpt2_with_lora(tmp_path):
    import keras_hub

    def make():
        keras.config.set_dtype_policy("mixed_bfloat16")
        model = keras_hub.models.CausalLM.from_preset(
            "hf://distilbert/distilgpt2", preprocessor=None
        )
        model.backbone.enable_lora(4)
        mg.attach(model, kernels="emulated").compile(
            Adam(1e-3), weighted_metrics=None, jit_compile=True
        )
        return model

    tokens = np.random.default_rng(0).integers(0, 50257, (1, 9))
    batch = {"token_ids": tokens[:, :-1], "padding_mask": np.ones((1, 8), bool)}, tokens[:, 1:]
    train = lambda model: [model.train_on_batch(*batch) for _ in range(2)]
    model = make()
    other = resumed_beside(model, make, tmp_path / "run", train)
    assert (tmp_path / "run").stat().st_size < 8 * 2**20
    seeds = [each for each in model.variables if "seed" in each.name]
    assert any(each.numpy()[1] for each in seeds)
    for ours, theirs in zip(
        *([*m.variables, *m.optimizer.variables] for m in (model, other)), strict=True
    ):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
