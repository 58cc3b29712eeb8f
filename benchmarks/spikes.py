"""How many steps `spike_factor=10` skips in the examples, whose data is clean."""

import contextlib
import io
import pathlib
import runpy
import sys
import tempfile
from collections.abc import Sequence
from typing import Any
from unittest import mock

import keras

import mixedgrad as mg
from benchmarks.timing import print_table

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
FACTOR = 10


def optimizers_after(example: str) -> list[mg.LossScaleOptimizer]:
    """Runs an example with its defaults, and with the factor on each attached model."""
    attach, optimizers = mg.attach, []

    def attach_with_factor(model: keras.Model, **options: Any) -> keras.Model:
        plain = attach(model, **options).optimizer
        if plain is not None and not isinstance(plain, mg.LossScaleOptimizer):  # In float32.
            model.optimizer = mg.LossScaleOptimizer(plain, 1, dynamic=False)
        held = [each for each in vars(model).values() if isinstance(each, mg.LossScaleOptimizer)]
        for optimizer in held:
            optimizer.spike_factor = FACTOR
        optimizers.append(held[0])  # Each counts every skip, and the first is applied once a step.
        return model

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.object(mg, "attach", attach_with_factor),
        mock.patch.multiple(sys, argv=[example], path=[str(EXAMPLES), *sys.path]),
    ):
        runpy.run_path(str(EXAMPLES / f"{example}.py"))
    keras.config.set_dtype_policy("float32")
    return optimizers


def measure(examples: Sequence[str]) -> None:
    rows = []
    for example in examples:
        optimizers = optimizers_after(example)
        skipped = sum(int(each.skipped_steps.numpy()) for each in optimizers)
        steps = skipped + sum(int(each.iterations.numpy()) for each in optimizers)
        rows.append([example, f"{steps:,}", str(skipped), f"{skipped / steps:.3%}"])
    print_table(f"Skips with spike_factor={FACTOR}", ["Example", "Steps", "Skipped", "Share"], rows)


def main(out: pathlib.Path) -> None:
    measure(["digits", "jacobian_regularization", "poisson", "kdv", "wgan_gp"])
