"""Whole steps of `fit` under a limit on memory, modelled for an H100, beside stock Keras's."""

import dataclasses
import functools
import gc
import pathlib
import time
import warnings
from collections.abc import Callable
from typing import Any

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accelerator, llama, models, whole_step
from benchmarks.timing import print_table

TENTH, KIB_FOR_A_TOKEN = {"activation_memory": 0.1}, 128
ROWS = ((1, 8192, TENTH), (8, 1024, TENTH), (1, 32768, {"memory_budget": "6GiB"}))
# Each model, its length, the numbers of leading layers in `keras.remat`, and our budgets in GiB.
CURVES = {
    "4 layers, 8,192 tokens": (llama.SMALL, 8192, (0, 1, 2, 3, 4), (16, 8, 4, 1, 0.5)),
    "1.2 billion parameters, 4,096 tokens": (llama.BILLION, 4096, (0, 8, 16), (64, 16, 8, 4)),
}


def _mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"


def _named(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items()) or "None"


def _compiled(folder: pathlib.Path, model: keras.Model, specs: Any) -> accelerator.Program:
    """With the time of tracing added to that of compiling."""
    gc.collect()
    start = time.process_time()
    text = accelerator.stablehlo_of_fit(model, specs)
    tracing = time.process_time() - start
    path = folder / f"tiling_{len(list(folder.glob('tiling_*.mlir')))}.mlir"
    (program,) = accelerator.compiled_for_h100({path: text})
    return dataclasses.replace(program, compiling=program.compiling + tracing)


def _attached(model: keras.Model, options: dict[str, Any]) -> keras.Model:
    return mg.attach(model, kernels="half", **options)


def _reported(model: keras.Model, specs: Any, program: accelerator.Program) -> str:
    x, y, *weights = specs
    peak = mg.memory_report(model, x, y, sample_weight=weights[0] if weights else None).peak
    return f"{peak / program.scratch:.2f}"


def _rows(compiled: Callable[..., accelerator.Program]) -> None:
    rows = []
    for batch, length, options in ROWS:
        model, specs = llama.llama(llama.SMALL), llama.specs(batch, length)
        stock = compiled(model, specs)
        for own in ({}, options):
            ours = compiled(_attached(model, own), specs)
            rows.append(
                [
                    *(f"{batch} x {length:,}", _named(own), _mib(ours.scratch)),
                    *(f"{ours.scratch / stock.scratch:.2f}", f"{1e3 * ours.seconds:.1f} ms"),
                    *(f"{ours.seconds / stock.seconds:.2f}", _reported(model, specs, ours)),
                    f"{ours.compiling / stock.compiling:.2f}",
                ]
            )
    print_table(
        "The 4-layer Llama, with ratios to stock fit's step",
        [
            *("Batch", "Option", "Scratch memory", "Ratio", "Roofline time", "Ratio"),
            *("memory_report over scratch", "Tracing and compiling"),
        ],
        rows,
    )


def _growth(compiled: Callable[..., accelerator.Program]) -> None:
    model, rows = llama.llama(llama.SMALL), []
    for length in (4096, 8192, 16384, 40960):
        budget = {"memory_budget": KIB_FOR_A_TOKEN * 2**10 * length}
        scratch = compiled(_attached(model, budget), llama.specs(1, length)).scratch
        rows.append([f"{length:,}", _mib(scratch), f"{scratch / length / 2**10:.0f}"])
    title = f"By length, with a budget of {KIB_FOR_A_TOKEN} KiB for each token"
    print_table(title, ["Tokens", "Scratch", "KiB for each token"], rows)


def _reports(compiled: Callable[..., accelerator.Program]) -> None:
    rows, columns = (
        [],
        (("bfloat16", {}), ("float16", {}), ("bfloat16", {"activation_memory": 0.25})),
    )
    for name, (build, batch) in whole_step.MODELS.items():
        rows.append([name])
        for dtype, options in columns:
            model = _attached(models.built(build, f"mixed_{dtype}"), options)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile("adam", loss, metrics=["accuracy"], jit_compile=True)
            specs = tf.TensorSpec([batch, *model.input_shape[1:]]), tf.TensorSpec([batch], tf.int32)
            rows[-1].append(_reported(model, specs, compiled(model, specs)))
    header = ["Model", "bfloat16", "float16", "bfloat16, activation_memory=0.25"]
    print_table("memory_report's peak over the compiler's scratch memory", header, rows)


def _in_remat(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def wrapped(x: tf.Tensor, **others: Any) -> tf.Tensor:
        return keras.remat(lambda x: call(x, **others))(x)

    return wrapped


def _curves(compiled: Callable[..., accelerator.Program], name: str) -> list[np.ndarray]:
    sizes, length, counts, budgets = CURVES[name]
    model, specs = llama.llama(sizes), llama.specs(1, length)
    layers, by_hand = model.backbone.transformer_layers, []
    for count in counts:
        for layer in layers[:count]:
            layer.call = _in_remat(layer.call)
        by_hand.append(compiled(model, specs))
        for layer in layers[:count]:
            del layer.call
    ours = [compiled(_attached(model, {"memory_budget": gib * 2**30}), specs) for gib in budgets]
    labels = [f"keras.remat on {n} layers" for n in counts] + [f"{n} GiB" for n in budgets]
    points = np.array([(each.scratch, each.seconds, each.compiling) for each in by_hand + ours])
    rows = [
        [label, _mib(point[0]), *(f"{ratio:.2f}" for ratio in point / points[0])]
        for label, point in zip(labels, points, strict=True)
    ]
    header = ["Choice", "Scratch memory", "Ratio", "Roofline time", "Tracing and compiling"]
    print_table(f"{name}, with ratios to stock fit's step", header, rows)
    return np.split(points[:, :2] / [2**30, points[0, 1]], [len(counts)])


def _plot(compiled: Callable[..., accelerator.Program], path: pathlib.Path) -> None:
    figure, axes = plt.subplots(1, len(CURVES), figsize=(9, 3.6), layout="constrained")
    for name, plot in zip(CURVES, axes, strict=True):
        by_hand, ours = _curves(compiled, name)
        plot.plot(
            *by_hand.T, "s-", color="gray", label="keras.remat on the first layers, stock fit"
        )
        plot.plot(*ours.T, "o-", label="memory_budget")
        plot.set(title=name, xlabel="Scratch memory in GiB", ylabel="Time over stock's")
        plot.set_xscale("log", base=2)
        plot.xaxis.set_major_formatter("{x:g}")
        plot.grid(alpha=0.3)
    figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("A Llama's whole step with LoRA in bfloat16, modelled for an H100")
    figure.savefig(path, dpi=110)


def main(out: pathlib.Path) -> None:
    warnings.filterwarnings("ignore", "activation_memory=.* can't be reached")
    folder = out / "h100"
    folder.mkdir(exist_ok=True)
    compiled = functools.partial(_compiled, folder)
    _rows(compiled)
    _growth(compiled)
    _reports(compiled)
    _plot(compiled, out / "tiling.png")
