"""One table of Keras programs. Each gives stock's results under `attach` and under `install`."""

import contextlib
import csv
import http.server
import json
import os
import pathlib
import threading
import urllib.parse
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import mixedgrad as mg
from tests.support import assert_close
from tests.training import steps
from tests.training.models import batches, classifier, compiled, dataset, fit

TOLERANCES = {"float32": 1e-4, "mixed_float16": 2e-3, "mixed_bfloat16": 2e-2}
OURS = {"loss_scale", "skipped_steps"}
DATA = batches(4)


def without_ours(logs):
    return {name: value for name, value in logs.items() if name not in OURS}


def outcome(model, epochs=2, **options):
    history = fit(model, DATA, epochs=epochs, **options)
    assert not any(history.get("skipped_steps", ()))
    return without_ours(history), model.get_weights()


def own_step(cls):
    def program(policy, prepare, folder):
        return outcome(prepare(steps.built(cls, policy)))

    program.__name__ = cls.__name__
    return program


def plain(policy, prepare, optimizer=None):
    model = classifier(policy, dropout=0.25)
    # Accuracy would jump with the last bit of a logit.
    metrics = [keras.metrics.SparseCategoricalCrossentropy("entropy", from_logits=True)]
    model.compile(optimizer or steps.sgd(), steps.cross_entropy, metrics=metrics)
    return prepare(model)


def batch_by_batch(policy, prepare, folder):
    model = plain(policy, prepare)
    weights = np.linspace(0, 2, 16)
    return [
        model.train_on_batch(*DATA[0]),
        model.train_on_batch(*DATA[1], sample_weight=weights),
        dict(model.train_on_batch(*DATA[2], return_dict=True)),
        model.test_on_batch(*DATA[3]),
        model.evaluate(dataset(DATA), verbose=0),
        model.predict(DATA[0][0], verbose=0).astype("float32"),
    ]


@contextlib.contextmanager
def local_server(events):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            events.append(without_ours(json.loads(urllib.parse.parse_qs(body)["data"][0])))
            self.send_response(200)
            self.end_headers()

    direct = mock.patch.dict(os.environ, no_proxy="127.0.0.1")
    with direct, http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def callbacks_that_watch(policy, prepare, folder):
    events, seen = [], []
    with local_server(events) as address:
        watchers = [
            callbacks.CSVLogger(folder / "log.csv"),
            callbacks.TensorBoard(folder / "board", histogram_freq=1, update_freq=2),
            callbacks.RemoteMonitor(address),
            callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs)),
            *(callbacks.History(), callbacks.ProgbarLogger(), callbacks.TerminateOnNaN()),
        ]
        result = outcome(plain(policy, prepare), validation_data=dataset(DATA), callbacks=watchers)
    rows = csv.DictReader((folder / "log.csv").read_text().splitlines())
    rows = [{name: float(value) for name, value in without_ours(row).items()} for row in rows]
    scalars = {
        f"{value.tag} {event.step}": tf.make_ndarray(value.tensor)
        for path in (folder / "board/train").glob("events*")
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag.endswith(("loss", "entropy", "learning_rate"))
    }
    assert (len(events), len(rows), "epoch_loss 1" in scalars) == (2, 2, True)
    return result, events, rows, scalars, list(map(without_ours, seen))


def callbacks_that_steer(policy, prepare, folder):
    model = plain(policy, prepare, keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
    steering = [
        callbacks.SwapEMAWeights(swap_on_epoch=True),
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        callbacks.ReduceLROnPlateau(mode="max", patience=1, factor=0.5),
        callbacks.EarlyStopping(mode="max", patience=2, restore_best_weights=True),
    ]
    return outcome(model, 9, validation_data=dataset(DATA), callbacks=steering)


class StopError(Exception):
    pass


def _interrupt(epoch, logs):
    if epoch == 1:
        raise StopError


def callbacks_that_save(policy, prepare, folder):
    model = prepare(compiled(classifier(policy), steps.sgd()))
    backup = callbacks.BackupAndRestore(folder / "backup")
    with pytest.raises(StopError):
        outcome(model, callbacks=[backup, callbacks.LambdaCallback(on_epoch_begin=_interrupt)])
    best = callbacks.ModelCheckpoint(folder / "best.keras", "loss", save_best_only=True)
    history, weights = outcome(model, 3, callbacks=[backup, best])
    keras.config.set_dtype_policy(policy)
    loaded = keras.saving.load_model(folder / "best.keras")
    return history["loss"], weights, loaded.get_weights(), loaded.optimizer.iterations


def orbax_checkpoints(policy, prepare, folder):
    model = prepare(compiled(classifier(policy), steps.sgd()))
    saver = callbacks.OrbaxCheckpoint(str(folder / "orbax"), save_on_background=False)
    history, weights = outcome(model, callbacks=[saver])
    keras.config.set_dtype_policy(policy)
    loaded = keras.saving.load_model(str(folder / "orbax"))
    return history["loss"], weights, loaded.get_weights(), loaded.optimizer.iterations


def changed_options(policy, prepare, folder):
    model = plain(policy, prepare)
    # Keras's wrapper answers for nothing but the rate.
    optimizer = model.optimizer.inner_optimizer if policy == "mixed_float16" else model.optimizer
    optimizer.momentum, optimizer.clipnorm, model.optimizer.learning_rate = 0.5, 0.3, 0.2
    return outcome(model), optimizer.nesterov, optimizer.get_config()["momentum"]


class Overriding(keras.optimizers.SGD):
    def scale_loss(self, loss):
        return 3 * loss

    def apply_gradients(self, grads_and_vars):
        return super().apply_gradients((g / 2, v) for g, v in grads_and_vars)

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient + 0.1 * variable, variable, learning_rate)

    def finalize_variable_values(self, var_list):
        var_list[0].assign(var_list[0] / 2)


def overridden_methods(policy, prepare, folder):
    return outcome(plain(policy, prepare, Overriding(0.1)))


def several_optimizers_in_one(policy, prepare, folder):
    if policy == "mixed_float16":
        pytest.skip("Stock Keras's wrapper hides them from ReduceLROnPlateau, which raises.")
    slow, fast = (keras.optimizers.SGD(rate, name=f"at_{rate}") for rate in (0.05, 0.2))
    both = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(slow, {".*kernel": fast}))
    lower = callbacks.ReduceLROnPlateau("loss", mode="max", patience=1)
    return outcome(plain(policy, prepare, both), 3, callbacks=[lower])


PROGRAMS = [
    *map(own_step, steps.STEPS),
    *(batch_by_batch, callbacks_that_watch, callbacks_that_steer, callbacks_that_save),
    *(orbax_checkpoints, changed_options, overridden_methods, several_optimizers_in_one),
]


def with_float32s_mask(x, rate, dropout=tf.nn.experimental.stateless_dropout, **options):
    """An attached model draws that in any dtype."""
    is_kept = dropout(tf.ones_like(x, "float32"), rate, **options) > 0
    return tf.where(is_kept, x / (1 - rate), tf.zeros_like(x))


@pytest.mark.each_once
@pytest.mark.cells
@pytest.mark.parametrize("policy", TOLERANCES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_gives_stocks_results(program, policy, tmp_path):
    def run(way, prepare=lambda model: model):
        (tmp_path / way).mkdir()
        return program(policy, prepare, tmp_path / way)

    with mock.patch.object(tf.nn.experimental, "stateless_dropout", with_float32s_mask):
        expected = run("stock")
    attached = run("attached", mg.attach)
    with mg.install():
        installed = run("installed")
    for ours in (attached, installed):
        assert_close(ours, expected, rtol=TOLERANCES[policy], atol=TOLERANCES[policy] / 4)


def test_the_table_has_every_built_in_callback():
    source = pathlib.Path(__file__).read_text()
    names = {name for name in dir(callbacks) if name[0].isupper()} - {"Callback", "CallbackList"}
    assert {name for name in names if f"callbacks.{name}(" not in source} == set()
