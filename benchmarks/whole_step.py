"""The whole step that `fit` runs, modelled for an H100, beside stock Keras's."""

import pathlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accelerator, models
from benchmarks.timing import print_table

MODELS = accelerator.MODELS | {"ResNet-50": (models.resnet50_in_blocks, 128)}


def compiled_model(
    build: Callable[[], keras.Model], dtype: str, options: dict[str, Any] | None
) -> keras.Model:
    """A classifier with Adam and an accuracy metric: attached with `options`, or else stock's."""
    model = models.built(build, f"mixed_{dtype}")
    model.dtype_policy = f"mixed_{dtype}"  # By this, stock Keras adds its loss scale.
    if options is not None:
        mg.attach(model, **options)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"], jit_compile=True)
    assert dtype != "float16" or isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    return model


def specs_for(model: keras.Model, batch: int) -> tuple[tf.TensorSpec, tf.TensorSpec]:
    return tf.TensorSpec([batch, *model.input_shape[1:]]), tf.TensorSpec([batch], tf.int32)


def _stablehlo(build: Callable[[], keras.Model], batch: int, dtype: str, *, ours: bool) -> str:
    model = compiled_model(build, dtype, {"kernels": "half"} if ours else None)
    return accelerator.stablehlo_of_fit(model, specs_for(model, batch))


def _row(folder: pathlib.Path, name: str, dtype: str) -> list[str]:
    stem = f"fit_{name.lower().replace(' ', '_')}_{dtype}"
    stock, ours = accelerator.compiled_for_h100(
        {
            folder / f"{stem}_{who}.mlir": _stablehlo(*MODELS[name], dtype, ours=who == "ours")
            for who in ("stock", "ours")
        }
    )
    return [
        *(name, dtype, f"{1e3 * stock.seconds:.2f} ms", f"{ours.seconds / stock.seconds:.3f}"),
        f"{ours.scratch / stock.scratch:.2f}",
        *(f"{ours.launches} to {stock.launches}", f"{ours.waits} to {stock.waits}"),
    ]


def main(out: pathlib.Path) -> None:
    folder = out / "h100"
    folder.mkdir(exist_ok=True)
    print_table(
        "A step of fit with Adam and an accuracy metric, modelled for an H100, over stock's",
        ["Model", "dtype", "Stock's time", "Roofline time", "Scratch", "Kernels", "Host waits"],
        [_row(folder, name, dtype) for name in MODELS for dtype in accelerator.DTYPES],
    )
