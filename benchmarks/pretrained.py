"""The error of a pretrained language model's whole gradient under XLA, against float32's."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import huggingface_hub
import keras
import keras_hub
import numpy as np
import tensorflow as tf
import tokenizers

import mixedgrad as mg
from benchmarks import accuracy, models, spikes
from benchmarks.timing import print_table

MODEL = "distilbert/distilgpt2"
TEXT = pathlib.Path(__file__).parents[1] / "examples" / "as_you_like_it.txt"
OUR_TAPE = functools.partial(mg.GradientTape, kernels="emulated")


def _gradient(model: keras.Model, tokens: np.ndarray, tape: Any) -> Callable[[float], np.ndarray]:
    """From a loss scale to the unscaled gradients of all weights, as one vector."""

    @tf.function(jit_compile=True, autograph=False)
    def gradients(x: tf.Tensor, scale: tf.Tensor) -> list[tf.Tensor]:
        def forward(x: tf.Tensor) -> tf.Tensor:
            return model({"token_ids": x, "padding_mask": tf.ones_like(x)})

        with tape() as recording:
            loss = accuracy.cross_entropy(forward, x, tokens[:, 1:], tape) * scale
        found = recording.gradient(loss, model.trainable_weights)
        return tf.concat([tf.reshape(each, [-1]) for each in found], 0) / scale

    return lambda scale: gradients(tokens[:, :-1], tf.constant(scale)).numpy().astype("float64")


def main(out: pathlib.Path) -> None:
    tokenizer = tokenizers.Tokenizer.from_file(
        huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")
    )
    tokens = np.reshape(tokenizer.encode(TEXT.read_text()).ids[: 4 * 65], (4, 65)).astype("int32")
    load = functools.partial(
        keras_hub.models.CausalLM.from_preset, f"hf://{MODEL}", preprocessor=None
    )
    exact = _gradient(models.built(load, "float32"), tokens, tf.GradientTape)(1.0)

    def error(gradient: np.ndarray) -> float:
        return np.nan_to_num(np.linalg.norm(gradient - exact) / np.linalg.norm(exact), nan=np.inf)

    rows = []
    for dtype in ("bfloat16", "float16"):
        model = models.built(load, f"mixed_{dtype}")
        scales = accuracy.STOCK_SCALES if dtype == "float16" else [1.0]
        stock = min(map(error, map(_gradient(model, tokens, tf.GradientTape), scales)))
        ours = error(_gradient(model, tokens, OUR_TAPE)(1.0))
        rows.append([MODEL, dtype, f"{100 * stock:.2f}", f"{100 * ours:.2f}"])
    header = ["Model", "dtype", "Stock, best scale", "mixedgrad, emulated kernels, no scale"]
    print_table("The whole gradient's error against float32 under XLA, in percent", header, rows)
    spikes.measure(["finetune", "lora"])
