"""The whole step that `fit` runs on a GPU without XLA, modelled beside stock Keras's."""

import concurrent.futures
import multiprocessing
import os
import pathlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accelerator, models, op_graph, whole_step
from benchmarks.timing import print_table

MODELS = whole_step.MODELS | {"Plain CNN": (lambda: models.cnn(64, 64, batch_norm=False), 128)}
WAYS = {
    "stock": None,
    "ours": {"kernels": "half"},
    "op_by_op": {"kernels": "half", "compile_pieces": False},
}


def _row(folder: pathlib.Path, name: str, dtype: str) -> list[str]:
    build, batch = MODELS[name]
    costs = []
    for way, options in WAYS.items():
        model = whole_step.compiled_model(build, dtype, options)
        specs = whole_step.specs_for(model, batch)
        costs.append(op_graph.cost(accelerator.step_of_fit(model, specs), specs, folder))
        path = folder / f"ops_{name.lower().replace(' ', '_')}_{dtype}_{way}.kernels"
        path.write_text(costs[-1].listing)
    stock, *ours = costs
    ratios = [(each.launches / stock.launches, each.bytes / stock.bytes) for each in ours]
    copies = f"{ours[0].host_copies} to {stock.host_copies}"
    return [name, dtype, str(stock.launches), *(f"{r:.2f}" for r in sum(ratios, ())), copies]


def _adam_row(folder: pathlib.Path, name: str, options: dict[str, Any] | None) -> list[str]:
    weight, optimizer = keras.Variable(tf.ones([2048, 2048], "bfloat16")), keras.optimizers.Adam()
    if options is not None:
        optimizer = mg.LossScaleOptimizer(optimizer, 1, dynamic=False, **options)
    optimizer.build([weight])
    step = mg.function(lambda gradient: optimizer.apply([gradient], [weight])).python_function
    moved = op_graph.cost(step, [tf.TensorSpec(weight.shape, "bfloat16")], folder).bytes
    return [name, f"{moved / 2048**2:.0f}"]


def _in_a_process(function: Callable[..., list[str]], *args: Any) -> list[str]:
    with (
        mock.patch.dict(os.environ, op_graph.ENVIRONMENT),
        concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *args).result()


def main(out: pathlib.Path) -> None:
    folder = out / "h100"
    folder.mkdir(exist_ok=True)
    header = ["Model", "dtype", "Stock's launches", "Launches", "Bytes"]
    print_table(
        "A step of fit without XLA, with Adam and an accuracy metric, modelled, over stock's",
        [*header, "Launches, op by op", "Bytes, op by op", "Copies to the host"],
        [_in_a_process(_row, folder, name, d) for name in MODELS for d in accelerator.DTYPES],
    )
    ways = {"Stock": None, "Master weights": {}, "master_weights=False": {"master_weights": False}}
    print_table(
        "Adam on a bfloat16 variable without XLA, with the guard's checks, modelled",
        ["", "Bytes moved for each parameter"],
        [_in_a_process(_adam_row, folder, *way) for way in ways.items()],
    )
    print(f"Each step's launches are listed in {folder}")
