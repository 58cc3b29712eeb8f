"""The halves of the runs in test_resume.py. As a program, it is the process that resumes."""

import pathlib
import sys

import tests.conftest  # noqa: F401 (the same TensorFlow settings as the tests)

# isort: split
import keras
import numpy as np
import tensorflow as tf

import mixedgrad as mg
from tests.training.models import attached, batches, fit, poisoned

KINDS = ("mixed", "masters")
WAYS = ("keras", "weights", "checkpoint", "backup")
DATA = [*batches(3), poisoned(batches(1)[0], np.nan)]


def new_model(kind):
    inner = keras.optimizers.Adam(0.01, gradient_accumulation_steps=4)
    optimizer = mg.LossScaleOptimizer(inner, 2**8, dynamic_growth_steps=2, hysteresis=2)
    if kind == "masters":
        return attached("float16", optimizer)
    return attached("mixed_float16", optimizer, penalty=mg.layers.JacobianPenalty)


def fixture_model():
    """Half variables, a penalty and our optimizer: everything that has saved state."""

    def penalties(layer):
        layer = mg.layers.SpectralPenalty(layer, iterations=2, name="spectral")
        layer = mg.layers.GradientPenalty(layer, 0.5, one_sided=True, every=2, name="gradient")
        return mg.layers.JacobianPenalty(layer, 0.25, seed=3, name="jacobian")

    return attached(
        "float16", mg.LossScaleOptimizer(keras.optimizers.SGD(0.01, 0.9), 2**6), penalty=penalties
    )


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


def soak_data():
    clean, random = batches(1900), np.random.default_rng(0)
    dirty = list(clean)
    for index, position in enumerate(random.integers(0, 1900, 100)):
        dirty.insert(position, poisoned(clean[position], [np.inf, np.nan, 1e5][index % 3]))
    return clean, dirty


def soak(part, folder):
    path = folder / "soak.keras"
    model = mg.attach(keras.saving.load_model(path)) if part else attached()
    fit(model, soak_data()[1][part * 700 : (part + 1) * 700])
    model.save(path)


if __name__ == "__main__":
    root = pathlib.Path(sys.argv[1])
    if len(sys.argv) > 2:
        soak(int(sys.argv[2]), root)
    else:
        for kind in KINDS:
            for way in WAYS:
                second_half(kind, way, root / kind)
