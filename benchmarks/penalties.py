"""What a penalty adds to a compiled step."""

import pathlib
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accuracy, models
from benchmarks.timing import print_table, race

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
