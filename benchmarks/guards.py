"""A compiled training step with our optimizer and guards, beside Keras's wrapper."""

import pathlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import mixedgrad as mg
from benchmarks import models
from benchmarks.cost import MODELS
from benchmarks.timing import print_table, race


def _step(name: str, policy: str, jit: bool, ours: bool) -> Callable[[], Any]:
    build, size = MODELS[name]
    model = models.built(build, policy)
    wrapper = mg.LossScaleOptimizer if ours else keras.optimizers.LossScaleOptimizer
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # A rate of 0 and a low scale keep both from skipping or drifting apart.
    model.compile(
        wrapper(keras.optimizers.Adam(0.0), 2.0**4), loss, metrics=["accuracy"], jit_compile=jit
    )
    (mg.attach(model) if ours else model).make_train_function()
    batch = tuple(map(tf.constant, models.batch_for(model, size)))
    return lambda: model.train_function([batch])["loss"].numpy()


def main(out: pathlib.Path) -> None:
    rows = []
    for name in MODELS:
        # In float32 both tapes do the same work, so the difference is the guards alone.
        times = [
            race({str(ours): _step(name, policy, jit, ours) for ours in (True, False)})
            for policy in ("float32", "mixed_float16")
            for jit in (False, True)
        ]
        rows.append([name, *(f"{each['True'] / each['False']:.2f}" for each in times)])
    header = [
        f"{policy}, {mode}" for policy in ("float32", "mixed_float16") for mode in ("graph", "XLA")
    ]
    print_table(
        "An attached step, as a ratio to one with Keras's wrapper", ["Model", *header], rows
    )
