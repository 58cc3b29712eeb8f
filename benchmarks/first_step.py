"""The time that the first step takes to trace and compile, beside stock Keras's."""

import concurrent.futures
import multiprocessing
import pathlib
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import accelerator, models, whole_step
from benchmarks.timing import print_table

# Each model, its batch's size, and the number of runs of which the fastest counts.
MODELS = {
    "MLP, 3 layers": (lambda: models.mlp(64, 128, 128, 10), 32, 2),
    "CNN, 2 blocks": (models.cnn, 32, 2),
    "Transformer, 2 blocks": (models.transformer, 32, 2),
    "BERT-base": (whole_step.bert, 2, 2),
}


def _prepared(name: str, dtype: str, options: dict[str, Any] | None) -> tuple[keras.Model, Any]:
    build, size, _ = MODELS[name]
    tf.function(lambda x: tf.sin(x @ x), jit_compile=True)(tf.ones([2, 2]))  # Loads the compiler.
    model = whole_step.compiled_model(build, dtype, options)
    return model, whole_step.specs_for(model, size)


def _on_this_cpu(name: str, dtype: str, *, ours: bool) -> tuple[float]:
    """The first `fit` on one batch, less the second."""
    model, specs = _prepared(name, dtype, {} if ours else None)
    x, y = tf.nest.map_structure(lambda s: np.ones(s.shape, s.dtype.as_numpy_dtype), specs)
    seconds = []
    for _ in range(2):
        start = time.process_time()
        model.fit(x, y, batch_size=len(y), shuffle=False, verbose=0)
        seconds.append(time.process_time() - start)
    return (seconds[0] - seconds[1],)


def _for_an_h100(name: str, dtype: str, folder: pathlib.Path, *, ours: bool) -> tuple[float, float]:
    """TensorFlow's part, which is building, tracing and translating the step; and XLA's."""
    model, specs = _prepared(name, dtype, {"kernels": "half"} if ours else None)
    start = time.process_time()
    text = accelerator.stablehlo_of_fit(model, specs)
    tracing = time.process_time() - start
    return tracing, accelerator.compiled_for_h100({folder / "first_step.mlir": text})[0].compiling


def _fastest(function: Any, name: str, *args: Any) -> np.ndarray:
    """Stock's seconds, then ours. Each run has a new process, and the two take turns."""
    runs = []
    for ours in [False, True] * MODELS[name][2]:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            runs.append(pool.submit(function, name, *args, ours=ours).result())
    return np.array([np.min(runs[::2], 0), np.min(runs[1::2], 0)])


def _row(folder: pathlib.Path, name: str, dtype: str) -> list[str]:
    cpu, h100 = _fastest(_on_this_cpu, name, dtype), _fastest(_for_an_h100, name, dtype, folder)
    figures = (
        (f"{stock:.1f} s", f"{ours / stock:.2f}") for stock, ours in (cpu.sum(1), h100.sum(1))
    )
    return [name, dtype, *sum(figures, ()), *(f"{each:+.1f} s" for each in h100[1] - h100[0])]


def main(out: pathlib.Path) -> None:
    folder = out / "h100"
    folder.mkdir(exist_ok=True)
    header = ["Model", "dtype", "CPU: stock", "CPU: ratio", "H100: stock", "H100: ratio"]
    print_table(
        "Processor time to trace and compile the first step under XLA, over stock's",
        [*header, "More in TensorFlow", "More in XLA"],
        [_row(folder, name, dtype) for name in MODELS for dtype in accelerator.DTYPES],
    )
