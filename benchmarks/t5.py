"""What `stabilize` takes to repair FLAN-T5-small, and what the repaired model costs."""

import concurrent.futures
import multiprocessing
import pathlib
import re
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accelerator, models
from benchmarks.timing import print_table, resident_peak
from examples import t5_weights

BATCH, LENGTH = 8, 64
STEP_BATCH, STEP_LENGTH = 32, 256
# Nothing like the play that `stabilize` sees.
UNSEEN = {
    "Translate to German: The weather is fine today.": "Das Wetter ist heute schön.",
    "Translate to French: Where is the railway station?": "Où est la gare?",
    "What is the boiling point of water?": "100 degrees Celsius",
    "Is this review positive? The film was long, dull and badly acted.": "No",
    "Summarize: The council met on Monday and voted to repair the old bridge, which has been "
    "closed since the floods of last spring.": "The bridge will be repaired.",
    "If a box holds 12 eggs, how many do 3 boxes hold?": "36",
    "Write a sentence about a cat and a piano.": "A cat sleeps on the piano.",
    "Correct the grammar: She go to school every days.": "She goes to school every day.",
}


def _seen() -> Any:
    text = pathlib.Path(t5_weights.__file__).with_name("as_you_like_it.txt").read_text()
    lines = [line.strip() for line in text.splitlines() if len(line.split()) > 4]
    passages = [" ".join(lines[start : start + 5]) for start in range(0, 5 * BATCH, 5)]
    prompts = ["Punctuate: " + re.sub(r"[^\w\s]", "", each.lower()) for each in passages]
    return t5_weights.examples(prompts, passages, LENGTH)[0]


def _cost(is_repair: bool) -> tuple[int, int, float]:
    """The memory is that of a second call, on a fresh model, to leave out what loads only once."""
    x, seconds = _seen(), []
    waiting = [models.built(t5_weights.load, "mixed_float16")]

    def call() -> None:
        start = time.perf_counter()
        mg.stabilize(waiting[0], x) if is_repair else waiting[0](x)
        seconds.append(time.perf_counter() - start)

    def renew() -> None:
        waiting.clear()
        keras.backend.clear_session()
        waiting.append(models.built(t5_weights.load, "mixed_float16"))

    return *resident_peak(call, between=renew), max(seconds)


def _costs() -> None:
    rows = []
    for name, is_repair in (("A forward pass", False), ("stabilize", True)):
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            before, peak, seconds = pool.submit(_cost, is_repair).result()
        sizes = (f"{size / 2**20:,.0f}" for size in (peak, peak - before))
        rows.append([name, f"{seconds:.0f}", *sizes])
    print_table(
        f"FLAN-T5-small, {BATCH} examples of {LENGTH} tokens, eager, on this machine's CPU",
        ["", "Seconds", "The process's peak, MiB", "Growth, MiB"],
        rows,
    )


def _errors(named: dict[str, keras.Model]) -> dict[str, list[str]]:
    x, _, weights = t5_weights.examples(list(UNSEEN), list(UNSEEN.values()), LENGTH)
    found = {}
    for name, model in named.items():
        model.compile(jit_compile=True)
        both = np.float64(model(x)), np.float64(model.predict_on_batch(x))
        found[name] = np.array(both) * weights[..., None]
    exact = found["float32"]
    ratios = {
        name: np.sqrt(np.square(each - exact).sum((2, 3)) / np.square(exact).sum((2, 3))).max(1)
        for name, each in found.items()
    }
    return {name: [f"{each:.2%}" for each in pair] for name, pair in ratios.items()}


def _stablehlo(model: keras.Model, tape: Any) -> str:
    def gradients(y: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        x = dict(zip(model.input, inputs, strict=True))
        with tape() as recording:
            logits = tf.cast(model(x, training=True), tf.float32)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        return list(map(tf.convert_to_tensor, recording.gradient(loss, model.trainable_weights)))

    tokens = tf.TensorSpec([STEP_BATCH, STEP_LENGTH], tf.int32)
    return accelerator.stablehlo_of(gradients, [tokens] * (1 + len(model.input)))


def _beside_other_policies(out: pathlib.Path) -> None:
    policies = "float32", "mixed_bfloat16", "mixed_float16"
    named = {policy: models.built(t5_weights.load, policy) for policy in policies}
    named["mixed_float16, repaired"] = models.built(t5_weights.load, "mixed_float16")
    print(f"\n{mg.stabilize(named['mixed_float16, repaired'], _seen())}")
    print_table(
        "The error of the worst unseen sentence's logits against float32's",
        ["Policy", "Eager", "XLA"],
        [[name, *errors] for name, errors in _errors(named).items()],
    )
    (out / "h100").mkdir(exist_ok=True)
    programs = accelerator.compiled_for_h100(
        {
            out / "h100" / f"t5_{index}.mlir": _stablehlo(model, accelerator.OUR_TAPE)
            for index, model in enumerate(named.values())
        }
    )
    print_table(
        f"A forward and backward pass on {STEP_BATCH} examples of {STEP_LENGTH} tokens, modelled "
        "for an H100",
        ["Policy", "Roofline time", "Scratch memory"],
        [
            [name, f"{1e3 * each.seconds:.1f} ms", f"{each.scratch / 2**30:.1f} GiB"]
            for name, each in zip(named, programs, strict=True)
        ],
    )


def main(out: pathlib.Path) -> None:
    _costs()
    backbone = models.built(t5_weights.load, "mixed_float16").backbone
    print(f"\nThe backbone alone. {mg.stabilize(backbone, _seen())}")
    _beside_other_policies(out)
