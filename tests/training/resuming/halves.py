"""The halves of the runs in test_resume.py. As a program, it is the process that resumes."""

import functools
import pathlib
import sys

import tests.conftest  # noqa: F401 (the same TensorFlow settings as the tests)

# isort: split
import keras
import numpy as np
import tensorflow as tf

import mixedgrad as mg
from tests.training.models import attached, batches, classifier, fit, poisoned

KINDS = ("mixed", "masters")
WAYS = ("keras", "weights", "checkpoint", "backup")
DATA = [*batches(3), poisoned(batches(1)[0], np.nan)]


def new_model(kind):
    inner = keras.optimizers.Adam(0.01, gradient_accumulation_steps=4)
    optimizer = mg.LossScaleOptimizer(inner, 2**8, dynamic_growth_steps=2, hysteresis=2)
    if kind == "masters":
        optimizer.spike_factor = 10
        return attached("float16", optimizer)
    return attached("mixed_float16", optimizer, penalty=mg.layers.JacobianPenalty)


def fixture_model(**options):
    """Half variables, a penalty and our optimizer: everything that has saved state."""

    def penalties(layer):
        layer = mg.layers.SpectralPenalty(layer, iterations=2, name="spectral")
        layer = mg.layers.GradientPenalty(layer, 0.5, one_sided=True, every=2, name="gradient")
        return mg.layers.JacobianPenalty(layer, 0.25, seed=3, name="jacobian")

    optimizer = mg.LossScaleOptimizer(keras.optimizers.SGD(0.01, 0.9), 2**6, **options)
    return attached("float16", optimizer, penalty=penalties)


def outcome(model):
    return [np.asarray(v.numpy(), "float64") for v in (*model.weights, *model.optimizer.variables)]


class StopError(Exception):
    pass


def _interrupt(epoch, logs):
    if epoch == 2:
        raise StopError


def first_half(kind, folder):
    model = new_model(kind)
    callbacks = [
        keras.callbacks.BackupAndRestore(folder / "backup"),
        keras.callbacks.LambdaCallback(on_epoch_begin=_interrupt),
    ]
    try:
        fit(model, DATA, epochs=4, callbacks=callbacks)
    except StopError:
        model.save(folder / "model.keras")
        model.save_weights(folder / "model.weights.h5")
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(folder / "checkpoint")


def second_half(kind, way, folder):
    model = (
        mg.attach(keras.saving.load_model(folder / "model.keras"))
        if way == "keras"
        else new_model(kind)
    )
    if way == "weights":
        model.load_weights(folder / "model.weights.h5")
    if way == "checkpoint":
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(folder / "checkpoint")
    if way == "backup":
        fit(model, DATA, epochs=4, callbacks=[keras.callbacks.BackupAndRestore(folder / "backup")])
    else:
        fit(model, DATA, epochs=2)
    np.savez(folder / f"{way}.npz", *outcome(model))


def soak_data(outlier):
    """1,900 clean batches with one-hot labels, and the same with 100 bad ones among them."""
    clean = [(x, np.eye(10, dtype="float32")[y]) for x, y in batches(1900)]
    spoilers = [*(functools.partial(poisoned, value=v) for v in (np.inf, np.nan, 1e5)), outlier]
    dirty, random = list(clean), np.random.default_rng(0)
    for index, position in enumerate(random.integers(10, 1900, 100)):  # After the warm-up.
        dirty.insert(position, spoilers[index % 4](clean[position]))
    return clean, dirty


def with_outlying_label(batch):
    return batch[0], poisoned(batch[::-1], 1e3)[0]


def soak_model():
    model = mg.attach(classifier("mixed_float16"))
    model.compile(mg.LossScaleOptimizer(keras.optimizers.Adam(0.01), spike_factor=10), "mse")
    return model


def soak(part, folder):
    path = folder / "soak.keras"
    model = mg.attach(keras.saving.load_model(path)) if part else soak_model()
    fit(model, soak_data(with_outlying_label)[1][part * 700 : (part + 1) * 700])
    model.save(path)


if __name__ == "__main__":
    root = pathlib.Path(sys.argv[1])
    if len(sys.argv) > 2:
        soak(int(sys.argv[2]), root)
    else:
        for kind in KINDS:
            for way in WAYS:
                second_half(kind, way, root / kind)
