"""Time and peak memory of a forward and backward pass, as ratios to the stock tape."""

import pathlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import mixedgrad as mg
from benchmarks import accuracy, models
from benchmarks.timing import peak_bytes, print_table, race

MODELS = {
    "MLP": (lambda: models.mlp(784, 512, 512, 10, activation="relu"), 256),
    "CNN": (lambda: models.cnn(32), 32),
    "Transformer block": (lambda: models.transformer(1, 64, 128), 16),
}
TAPES = {"ours": mg.GradientTape, "stock": tf.GradientTape}
POLICIES = ("float32", "mixed_bfloat16", "mixed_float16")
MODES = ("eager", "graph", "XLA")


def step(name: str, policy: str, mode: str, tape_name: str, times: int = 1) -> Callable[[], Any]:
    build, size = MODELS[name]
    model, tape = models.built(build, policy), TAPES[tape_name]
    x, y = map(tf.constant, models.batch_for(model, size * times))

    def gradients(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        with tape() as recording:
            loss = accuracy.cross_entropy(lambda x: model(x, training=True), x, y, tape)
        return recording.gradient(loss, model.trainable_weights)

    if mode != "eager":
        gradients = tf.function(gradients, jit_compile=mode == "XLA", autograph=False)
    return lambda: gradients(x, y)[0].numpy()


def main(out: pathlib.Path) -> None:
    cases = [(name, policy) for policy in POLICIES for name in MODELS]
    # A larger batch, so that activations outweigh what the allocator rounds.
    jobs = [(step, (*case, mode, tape, 4)) for case in cases for mode in MODES for tape in TAPES]
    peaks = iter(peak_bytes(jobs))
    rows = []
    for name, policy in cases:
        times = [
            race({tape: step(name, policy, mode, tape) for tape in TAPES}, 1.5) for mode in MODES
        ]
        ratios = [each["ours"] / each["stock"] for each in times]
        ratios += [next(peaks) / next(peaks) for _ in MODES]
        rows.append([name, policy, *(f"{ratio:.2f}" for ratio in ratios)])
    header = [f"{what}, {mode}" for what in ("Time", "Memory") for mode in MODES]
    print_table(
        "Forward and backward, as a ratio to the stock tape", ["Model", "Policy", *header], rows
    )
