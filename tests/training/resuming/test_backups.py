"""A run that `BackupAndRestore` resumes is the unbroken one, wherever it was stopped."""

import contextlib
import pathlib
import shutil
import signal
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import mixedgrad as mg
from tests.support import assert_close, values
from tests.training.models import assert_same, compiled, dataset, fit
from tests.training.resuming.runs import DATA, everything, tuned

COUNT = 11  # Examples, in batches of 3, 3, 3 and 2.
IDS = np.arange(COUNT, dtype="float32")[:, None]
LABELS = np.sin(IDS)
FIXTURES = pathlib.Path(__file__).parents[1] / "saved"


class StopError(Exception):
    pass


class Stop(callbacks.Callback):
    """Raises before the step or the epoch that has this number in this call."""

    def __init__(self, step=None, epoch=None):
        super().__init__()
        self.steps_left, self.epoch = step, epoch

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            raise StopError

    def on_train_batch_begin(self, batch, logs=None):
        if self.steps_left == 0:
            raise StopError
        self.steps_left = self.steps_left and self.steps_left - 1


class Counts(keras.Layer):
    """How often it has been trained on each example."""

    def build(self, shape):
        self.seen = self.add_weight([COUNT], "zeros", trainable=False, aggregation="sum")

    def call(self, x, training=False):
        if training:
            self.seen.value.assign_add(
                tf.reduce_sum(tf.one_hot(tf.cast(x[:, 0], "int32"), COUNT), 0)
            )
        return x / COUNT


def small(optimizer=None, **options):
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential(
        [keras.Input((1,)), Counts(), keras.layers.Dropout(0.2, seed=1), dense]
    )
    options = {"run_eagerly": True, "metrics": ["mae"]} | options
    mg.attach(model).compile(optimizer or keras.optimizers.SGD(0.1, 0.5), "mse", **options)
    return model


class Shuffled(keras.utils.PyDataset):
    def __init__(self, shuffle=np.random.shuffle, **options):
        super().__init__(**options)
        self.order, self.shuffle = np.arange(COUNT), shuffle

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[3 * index : 3 * index + 3]
        return IDS[rows], LABELS[rows]

    def on_epoch_end(self):
        self.shuffle(self.order)


class WithOwnGenerator(Shuffled):
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        super().__init__(self.random.shuffle)


def examples():
    return tf.data.Dataset.from_tensor_slices((IDS, LABELS))


def forever():
    while True:
        yield from map(Shuffled().__getitem__, range(4))


arrays = lambda **options: {"x": IDS, "y": LABELS, "batch_size": 3} | options
given = lambda x, **options: {"x": x, "shuffle": False} | options
SOURCES = {
    "arrays": lambda seed: arrays(shuffle=False),
    "shuffled arrays": lambda seed: arrays(),
    "tf.data": lambda seed: given(examples().shuffle(5).batch(3).prefetch(2)),
    "of unknown length": lambda seed: given(examples().filter(lambda *_: True).shuffle(5).batch(3)),
    "repeated": lambda seed: given(examples().shuffle(20).batch(3).repeat(), steps_per_epoch=4),
    "PyDataset": lambda seed: {"x": Shuffled()},
    "PyDataset with workers": lambda seed: {"x": Shuffled(workers=2)},
    "PyDataset with a generator": lambda seed: {"x": WithOwnGenerator(seed)},
    "a generator": lambda seed: given(forever(), steps_per_epoch=4),
}
FILTERS = "ignore:Your input ran out of data", "ignore:.*as a Python generator's can't"


def run(source, seed, *more, make=small, epochs=3):
    """As a new process would. With no seed, every shuffle is its own."""
    keras.utils.set_random_seed(seed or np.random.default_rng().integers(2**30).item())
    if seed is None:
        tf.random.set_seed(None)
    model = make()
    with contextlib.suppress(StopError):
        model.fit(**SOURCES[source](seed), epochs=epochs, callbacks=list(more), verbose=0)
    return model


def run_with_stops(source, seed, folder, random, **options):
    """Returns the last model, and each epoch's logs."""
    logs, every = {}, int(random.integers(1, 4))
    noting = callbacks.LambdaCallback(on_epoch_end=logs.__setitem__)
    for step in (*random.integers(1, 6, 3), None):
        backup = callbacks.BackupAndRestore(folder, every, delete_checkpoint=False)
        model = run(source, seed, noting, backup, Stop(step), **options)
    return model, logs


@pytest.mark.core
@pytest.mark.each_once
@pytest.mark.filterwarnings(*FILTERS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_seeded_run_that_is_stopped_at_random_steps(tmp_path, source, seed):
    unbroken = run(source, 1)
    model, logs = run_with_stops(source, 1, tmp_path, np.random.default_rng([seed, len(source)]))
    assert_same(everything(model), everything(unbroken))
    for name, each in unbroken.history.history.items():
        assert [logs[epoch][name] for epoch in range(3)] == each


@pytest.mark.filterwarnings(*FILTERS)
@pytest.mark.parametrize(
    "source", [name for name in SOURCES if name not in ("arrays", "a generator")]
)
def test_with_no_seed_each_example_is_still_seen_once_an_epoch(tmp_path, source):
    model, _ = run_with_stops(source, None, tmp_path, np.random.default_rng(len(source)))
    assert model.layers[0].seen.numpy().tolist() == [3] * COUNT


@pytest.mark.filterwarnings(*FILTERS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_backup_at_each_epochs_end(tmp_path, source):
    run(source, 1, callbacks.BackupAndRestore(tmp_path), Stop(10))
    model = run(source, 1, callbacks.BackupAndRestore(tmp_path))
    assert model.history.epoch == [2]
    assert_same(everything(model), everything(run(source, 1)))


def test_on_two_replicas_and_with_several_steps_at_once(tmp_path, strategy):
    def on_replicas():
        with strategy.scope():
            return small(run_eagerly=False)

    for make in (on_replicas, lambda: small(steps_per_execution=2, run_eagerly=False)):
        run("shuffled arrays", None, callbacks.BackupAndRestore(tmp_path, 2), Stop(3), make=make)
        model = run("shuffled arrays", None, callbacks.BackupAndRestore(tmp_path, 2), make=make)
        assert model.layers[0].seen.numpy().tolist() == [3] * COUNT


@pytest.mark.quick
def test_lora_in_half_precision_under_xla_goes_on_with_the_batches_that_were_left(tmp_path):
    def train(*more):
        keras.utils.set_random_seed(0)
        model = compiled(mg.attach(tuned(quantized="int8"), kernels="emulated"), jit_compile=True)
        with contextlib.suppress(StopError):
            model.fit(*DATA[0], 4, 2, verbose=0, callbacks=list(more))
        return model

    train(callbacks.BackupAndRestore(tmp_path / "backup", 2), Stop(6))
    assert {each.name for each in (tmp_path / "backup").iterdir()} == {
        "latest.weights.h5",
        "training_metadata.json",
    }
    model = train(callbacks.BackupAndRestore(tmp_path / "backup", 2), Stop(2))
    assert model.optimizer.iterations.numpy() == 8
    assert_same(everything(model), everything(train()))


def test_a_model_whose_traces_a_load_makes_stale_goes_on(tmp_path):
    x = np.random.default_rng(0).normal(size=(16, 4))

    def train(*more):
        keras.utils.set_random_seed(0)
        (norm := keras.layers.Normalization()).adapt(x)
        model = keras.Sequential([keras.Input((4,)), norm, keras.layers.Dense(1)])
        mg.attach(model).compile("sgd", "mse")
        with contextlib.suppress(StopError):
            model.fit(x, x[:, 0], 4, 2, verbose=0, callbacks=list(more))
        return model

    train(callbacks.BackupAndRestore(tmp_path, 2), Stop(6))
    resumed = train(callbacks.BackupAndRestore(tmp_path, 2))
    assert_same(everything(resumed), everything(train()))


@pytest.mark.slow
def test_a_process_that_is_killed_while_it_saves(tmp_path):
    """Each run is killed at a random call of `fsync`, so with a draft that is whole or isn't."""
    script = """
import os, signal, sys
import tests.conftest
from tests.training.resuming.test_backups import callbacks, run
calls, fsync = iter(range(int(sys.argv[2]))), os.fsync
kill = lambda: os.kill(os.getpid(), signal.SIGKILL)
os.fsync = lambda file: kill() if next(calls, None) is None else fsync(file)
run("tf.data", 1, callbacks.BackupAndRestore(sys.argv[1], 1))
"""
    for calls in np.random.default_rng(0).integers(3, 12, 2):
        command = [sys.executable, "-c", script, tmp_path, str(calls)]
        ended = subprocess.run(command, cwd=FIXTURES.parents[2], timeout=200, check=False)
        assert ended.returncode == -signal.SIGKILL
    (tmp_path / "training_metadata.json").write_text(
        ""
    )  # As a kill in Keras's own write leaves it.
    model = run("tf.data", 1, callbacks.BackupAndRestore(tmp_path, 1, delete_checkpoint=False))
    assert_same(everything(model), everything(run("tf.data", 1)))
    assert len(list(tmp_path.iterdir())) == 2


class Worsens(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = 1 + epoch


def stateful(folder):
    watching = {"monitor": "score", "mode": "min"}
    return [
        callbacks.EarlyStopping(patience=3, restore_best_weights=True, **watching),
        callbacks.ReduceLROnPlateau(patience=2, **watching),
        callbacks.ModelCheckpoint(
            folder / "{epoch}.weights.h5", save_best_only=True, save_weights_only=True, **watching
        ),
        callbacks.CSVLogger(folder / "log.csv"),
        callbacks.SwapEMAWeights(swap_on_epoch=True),
    ]


@pytest.mark.core
@pytest.mark.parametrize("position", [0, 5], ids=["backup first", "backup last"])
@pytest.mark.parametrize(("every", "stop"), [("epoch", {"epoch": 3}), (3, {"step": 10})], ids=str)
def test_keras_callbacks_go_on_from_where_they_were(tmp_path, position, every, stop):
    def train(folder, stop):
        folder.mkdir(exist_ok=True)
        own = stateful(folder)
        own.insert(position, callbacks.BackupAndRestore(folder / "backup", every))
        make = lambda: small(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
        return run("arrays", 1, Worsens(), *own, stop, make=make, epochs=9)

    unbroken, _ = train(tmp_path / "unbroken", Stop()), train(tmp_path / "broken", Stop(**stop))
    model = train(tmp_path / "broken", Stop())
    assert model.history.epoch[-1] == 3
    assert_same(everything(model), everything(unbroken))
    folders = [tmp_path / "broken", tmp_path / "unbroken"]
    assert [sorted(x.name for x in each.iterdir()) for each in folders] == [
        ["1.weights.h5", "log.csv"]
    ] * 2
    assert len({(each / "log.csv").read_text() for each in folders}) == 1


def test_a_callback_of_ones_own_may_stand_after_the_backup(tmp_path):
    class Halves(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2

    def fail(epoch, logs):
        if epoch == 1:
            raise StopError

    failing = callbacks.LambdaCallback(on_epoch_end=fail)
    run("arrays", 1, callbacks.BackupAndRestore(tmp_path), Halves(), failing)
    model = run("arrays", 1, callbacks.BackupAndRestore(tmp_path), Halves())
    assert model.history.epoch == [2]
    assert_same(everything(model), everything(run("arrays", 1, Halves())))
    assert model.fit(IDS, LABELS, verbose=0).epoch == [0]


class OfObjects(Shuffled):
    def on_epoch_end(self):
        self.files = [pathlib.Path(str(each)) for each in np.random.permutation(COUNT)]


@pytest.mark.parametrize(
    ("x", "limit"),
    [
        (forever, "as a Python generator's can't"),
        (OfObjects, "`files` changes between epochs"),
        (
            lambda: examples().batch(3).map(lambda x, y: (x, y + tf.random.normal([]))),
            "draw random",
        ),
    ],
)
def test_data_that_cannot_be_replayed_is_announced_before_the_first_step(tmp_path, x, limit):
    model, backup = small(), callbacks.BackupAndRestore(tmp_path, 2)
    with pytest.raises(UserWarning, match=f"can't replay this data.*{limit}"):  # As an error here.
        model.fit(x(), steps_per_epoch=4, shuffle=False, callbacks=[backup], verbose=0)
    assert model.optimizer.iterations.numpy() == 0


def test_other_batches_start_the_epoch_over(tmp_path):
    run("arrays", 1, callbacks.BackupAndRestore(tmp_path, 2), Stop(6))
    model, backup = small(), callbacks.BackupAndRestore(tmp_path, 2)
    with pytest.warns(UserWarning, match="that epoch starts over"):
        assert model.fit(IDS, LABELS, COUNT, 2, verbose=0, callbacks=[backup]).epoch == [1]


def test_a_dataset_with_other_stages_is_read_up_to_the_batch(tmp_path):
    def train(data, stop=None):
        model, more = small(), [callbacks.BackupAndRestore(tmp_path, 1), Stop(stop)]
        model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=more)
        return model

    with pytest.raises(StopError):
        train(examples().batch(3), 6)
    with pytest.warns(UserWarning, match="other stages"):
        model = train(examples().take(COUNT).batch(3))
    assert model.layers[0].seen.numpy().tolist() == [2] * COUNT


def with_alpha(alpha, optimizer=None):
    model = compiled(tuned(lora=False), optimizer, run_eagerly=True)
    model.get_layer("adapted").enable_lora(2, alpha)
    return model


def test_a_backup_of_another_run_is_refused(tmp_path):
    sgd = keras.optimizers.SGD
    with pytest.raises(StopError):
        fit(
            with_alpha(16, sgd(momentum=0.9)),
            DATA,
            epochs=2,
            callbacks=[callbacks.BackupAndRestore(tmp_path), Stop(epoch=1)],
        )
    others = {
        "'lora_alpha': 2": with_alpha(2, sgd(momentum=0.9)),
        "use_ema": with_alpha(16, sgd(use_ema=True)),
    }
    for message, model in others.items():
        before = values(model.variables)
        with pytest.raises(ValueError, match=f"as it was saved.*{message}"):
            fit(model, DATA, epochs=2, callbacks=[callbacks.BackupAndRestore(tmp_path)])
        assert_same(values(model.variables), before)


def test_a_backup_is_still_a_weights_file_with_the_adapters_merged(tmp_path):
    model = compiled(tuned("float32"), run_eagerly=True)
    fit(model, DATA, callbacks=[callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)])
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        (plain := tuned("float32", lora=False)).load_weights(tmp_path / "latest.weights.h5")
    assert_close(plain(DATA[0][0]), model(DATA[0][0]), atol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize(("name", "steps"), [("backup1", 2), ("backup2", 3)])
def test_backups_of_each_format_open_whole(tmp_path, name, steps):
    """Written with Keras 3.10: after an epoch, and after one more step. Never regenerate them."""
    model, data = compiled(tuned(), run_eagerly=True), dataset(DATA)
    backup = callbacks.BackupAndRestore(shutil.copytree(FIXTURES / name, tmp_path / name))
    with pytest.raises(StopError):
        model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=[backup, Stop(0)])
    assert model.optimizer.iterations.numpy() == steps
    found = everything(model)
    assert_same(found, np.load(FIXTURES / f"{name}.npz").values())
