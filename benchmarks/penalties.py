"""What a penalty adds to a compiled step, and the Laplacian beside nested stock tapes."""

import functools
import pathlib
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accuracy, models
from benchmarks.timing import peak_bytes, print_table, race

MODELS = {
    "MLP 784-200-200-10": (lambda: models.mlp(784, 200, 200, 10, activation="relu"), 256),
    "CNN": (lambda: models.cnn(32, batch_norm=False), 32),
}
EVERY = 4


def _by_hand(model: keras.Model, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    with tf.GradientTape() as inner:
        inner.watch(x)
        logits = model(x, training=True)
    direction = tf.math.l2_normalize(tf.random.normal(tf.shape(logits)), 1)
    pulled = inner.gradient(logits, x, direction)
    return logits, 0.01 * logits.shape[1] / 2 * tf.reduce_sum(pulled**2) / x.shape[0]


def _steps(name: str, jit: bool, kind: str) -> Callable[[], Any]:
    """`EVERY` training steps, so that a penalty which takes turns gets one."""
    build, size = MODELS[name]
    model, optimizer = models.built(build, "float32"), keras.optimizers.SGD(1e-4, 0.9)
    x, y = map(tf.constant, models.batch_for(model, size))
    optimizer.build(model.trainable_weights)
    ours = kind in ("ours", "every")
    layer = (
        mg.layers.JacobianPenalty(model, every=EVERY if kind == "every" else 1) if ours else model
    )
    tape = mg.GradientTape if ours else tf.GradientTape

    @tf.function(jit_compile=jit, autograph=False)
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tape() as recording:
            logits, penalty = (
                _by_hand(model, x)
                if kind == "by hand"
                else (layer(x, training=True), sum(layer.losses))
            )
            loss = accuracy.cross_entropy(lambda _: logits, x, y, tape) + penalty
        optimizer.apply(recording.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return lambda: [step(x, y).numpy() for _ in range(EVERY)]


def _nested_tapes(model: keras.Model, x: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape(persistent=True) as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            u = model(x)
        slopes = tf.unstack(inner.gradient(u, x), axis=1)
    return sum(outer.gradient(slope, x)[:, i : i + 1] for i, slope in enumerate(slopes))


def laplacian(size: int, mode: str, ours: bool) -> Callable[[], Any]:
    model = models.built(lambda: models.mlp(2, 64, 64, 64, 1), "float32")
    function = functools.partial(mg.derivatives, kind="laplacian") if ours else _nested_tapes
    call = lambda x: function(model, x)  # noqa: E731
    if mode != "eager":
        call = tf.function(call, jit_compile=mode == "XLA", autograph=False)
    return functools.partial(call, tf.constant(models.batch_for(model, size)[0]))


def main(out: pathlib.Path) -> None:
    warnings.filterwarnings("ignore", "Under XLA, a penalty")
    rows = []
    for name in MODELS:
        for mode in ("graph", "XLA"):
            t = race(
                {
                    kind: _steps(name, mode == "XLA", kind)
                    for kind in ("plain", "by hand", "ours", "every")
                }
            )
            ratios = (t["ours"] / t["plain"], t["ours"] / t["by hand"], t["every"] / t["plain"])
            rows.append([name, mode, *(f"{ratio:.2f}" for ratio in ratios)])
    header = [
        "Model",
        "Mode",
        "Over the plain step",
        "Over nested stock tapes",
        f"every={EVERY}, over plain",
    ]
    print_table("A float32 step with JacobianPenalty(projections=1)", header, rows)

    rows, modes = [], ("eager", "graph", "XLA")
    peaks = iter(
        peak_bytes([(laplacian, (n, mode, True)) for mode in modes for n in (40960, 4096)])
    )
    for mode in modes:
        calls = {"ours": laplacian(4096, mode, True), "stock": laplacian(4096, mode, False)}
        np.testing.assert_allclose(calls["ours"](), calls["stock"](), atol=1e-5)
        t = race(calls, 4)
        rows.append([mode, f"{t['ours'] / t['stock']:.2f}", f"{next(peaks) / next(peaks):.1f}"])
    header = ["Mode", "Time over nested stock tapes", "Memory at 10 times the batch"]
    print_table("The Laplacian of a 2-64-64-64-1 network, batch 4,096", header, rows)
