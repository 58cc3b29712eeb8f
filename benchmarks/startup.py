"""The time that importing mixedgrad adds, and memory over a long eager run."""

import pathlib
import subprocess
import sys

import keras
import tensorflow as tf

import mixedgrad as mg
from benchmarks import models
from benchmarks.timing import print_table, resident_bytes

_IMPORT = (
    "import time, keras, tensorflow; start = time.perf_counter(); import mixedgrad;"
    "print(time.perf_counter() - start)"
)


def _growth_over_eager_steps(steps: int) -> int:
    model, x = models.built(lambda: models.mlp(8, 4), "mixed_float16"), tf.ones([4, 8])
    optimizer = mg.LossScaleOptimizer(keras.optimizers.SGD(1e-3))
    for step in range(steps + 500):
        if step == 500:
            before = resident_bytes()
        with mg.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean(model(x) ** 2))
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)
    return resident_bytes() - before


def main(out: pathlib.Path) -> None:
    command = [sys.executable, "-c", _IMPORT]
    seconds = min(
        float(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(2)
    )
    rows = [
        ["Importing, after TensorFlow and Keras", f"{seconds:.2f} s"],
        ["Growth over 10,000 eager steps", f"{_growth_over_eager_steps(10_000) / 2**20:.1f} MiB"],
    ]
    print_table("Start-up and long runs", ["What", "Measured"], rows)
