"""Pretrained SmolLM2 under `memory_budget` on this machine: beside stock, then on 8,192 tokens."""

import functools
import os
import pathlib
import subprocess
import sys
import time

import huggingface_hub
import keras
import keras_hub
import numpy as np
import tokenizers

import mixedgrad as mg
from benchmarks.timing import print_table, resident_peak

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
SHORT, SHORT_BUDGET, LONG, LONG_BUDGET = 1024, "600MiB", 8192, "4GiB"


def _step(model: keras.Model, tokens: np.ndarray) -> tuple[float, list[np.ndarray], int]:
    """The loss, the gradients, and the growth of resident memory. No weight moves."""
    optimizer = keras.optimizers.Adam(0.0, beta_1=0.0)  # Its momentum is then the gradient.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=True)
    x, logs = {"token_ids": tokens[:, :-1], "padding_mask": tokens[:, :-1] >= 0}, []
    step = functools.partial(model.train_on_batch, x, tokens[:, 1:], return_dict=True)
    before, peak = resident_peak(lambda: logs.append(step()))
    return logs[0]["loss"], [each.numpy() for each in optimizer._momentums], peak - before


def _beside_stock() -> None:
    vocabulary = huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")
    text = (EXAMPLES / "as_you_like_it.txt").read_text("utf-8")
    tokens = np.array([tokenizers.Tokenizer.from_file(vocabulary).encode(text).ids[: SHORT + 1]])
    model = keras_hub.models.CausalLM.from_preset(
        f"hf://{MODEL}", preprocessor=None, dtype="float32"
    )
    model.backbone.enable_lora(8)
    for weight in model.trainable_weights:  # LoRA starts from zeros, which hide half its gradients.
        weight.assign(weight + keras.random.normal(weight.shape, stddev=0.01, seed=0))
    stock = _step(model, tokens)
    ours = _step(mg.attach(model, memory_budget=SHORT_BUDGET), tokens)
    norm = np.linalg.norm
    worst = max(norm(a - b) / norm(b) for a, b in zip(ours[1], stock[1], strict=True))
    print_table(
        f"{MODEL} with LoRA on {SHORT:,} tokens, in float32 under XLA",
        ["", "Loss", "The worst gradient's relative difference", "The step's resident memory"],
        [
            [name, f"{loss:.6f}", gap, f"{growth / 2**20:,.0f} MiB"]
            for name, (loss, _, growth), gap in (
                ("Stock Keras", stock, ""),
                (f"memory_budget={SHORT_BUDGET!r}", ours, f"{worst:.1e}"),
            )
        ],
    )


def _the_example(out: pathlib.Path) -> None:
    flags = f"--model {MODEL} --length {LONG} --batch-size 1 --steps 2 --policy float32"
    command = [*flags.split(), "--memory-budget", LONG_BUDGET, "--out", out / "lora"]
    start = time.monotonic()
    child = subprocess.Popen([sys.executable, EXAMPLES / "lora.py", *command])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("examples/lora.py failed.")
    minutes, mib = (time.monotonic() - start) / 60, usage.ru_maxrss / 2**10
    print(
        f"\nThe whole example took {minutes:.0f} minutes, and its peak was {mib:,.0f} MiB resident."
    )


def main(out: pathlib.Path) -> None:
    _the_example(out)
    _beside_stock()
