"""The resident memory of a step that trains all of BERT-base on 512 tokens."""

import concurrent.futures
import multiprocessing
import pathlib
import time

import keras
import keras_hub
import numpy as np

import mixedgrad as mg
from benchmarks.timing import print_table, resident_peak

BATCH, LENGTH = 16, 512
# Each way's `activation_memory` and `master_weights`. `None` is stock Keras.
WAYS = {
    "Stock Keras": None,
    "attach": (1, True),
    "master_weights=False": (1, False),
    "activation_memory=0.15": (0.15, True),
    "Both": (0.15, False),
}


def _measure(way: str) -> tuple[int, int, int, float]:
    keras.config.set_dtype_policy("bfloat16")
    model = keras_hub.models.TextClassifier.from_preset(
        "hf://google-bert/bert-base-uncased", num_classes=2, preprocessor=None
    )
    optimizer = keras.optimizers.Adam(2e-5)
    if (options := WAYS[way]) is not None:
        optimizer = mg.LossScaleOptimizer(optimizer, master_weights=options[1])
        mg.attach(model, activation_memory=options[0])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=True)
    tokens = np.random.default_rng(0).integers(1000, 30000, (BATCH, LENGTH), "int32")
    x = {"token_ids": tokens, "segment_ids": 0 * tokens, "padding_mask": np.ones_like(tokens)}
    seconds = []

    def step() -> None:
        start = time.perf_counter()
        assert np.isfinite(model.train_on_batch(x, np.arange(BATCH) % 2, return_dict=True)["loss"])
        seconds.append(time.perf_counter() - start)

    before, peak = resident_peak(step)
    assert int(getattr(optimizer, "inner_optimizer", optimizer).iterations) == 2
    held = sum(each.numpy().nbytes for each in (*model.variables, *optimizer.variables))
    return peak, held, peak - before, seconds[-1]


def main(out: pathlib.Path) -> None:
    rows = []
    for way in WAYS:
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            *sizes, seconds = pool.submit(_measure, way).result()
        rows.append([way, *(f"{size / 2**20:,.0f}" for size in sizes), f"{seconds:.0f}"])
    print_table(
        f"BERT-base in bfloat16 with Adam under XLA, batch {BATCH}, in MiB, on this machine's CPU",
        ["", "The process's peak", "Weights and slots", "The step's growth", "Seconds"],
        rows,
    )
