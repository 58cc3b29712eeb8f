"""What `activation_memory` saves and costs, beside `keras.remat` by hand on the stock tape."""

import functools
import gc
import pathlib
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accelerator, accuracy, models
from benchmarks.timing import peak_bytes, print_table

SHARES = (1, 0.9, 0.75, 0.6, 0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1)
# Each model, its batch size, and the numbers of leading blocks to put in `keras.remat`.
MODELS = {
    "Transformer": (models.transformer_in_blocks, 32, range(9)),
    "ResNet-50": (models.resnet50_in_blocks, 128, (0, 1, 2, 3, 4, 6, 8, 11, 14, 17)),
}
Curve = np.ndarray  # Rows of scratch memory and time.


def _step(model: keras.Model, tape: Any, by_hand: int = 0) -> Callable[..., Any]:
    def forward(x: tf.Tensor) -> tf.Tensor:
        for index, block in enumerate(model.layers):
            call = functools.partial(block, training=True)
            x = keras.remat(lambda x, call=call: call(x))(x) if index < by_hand else call(x)
        return x

    def gradients(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        with tape() as recording:
            loss = accuracy.cross_entropy(forward, x, y, tape)
        return recording.gradient(loss, model.trainable_weights)

    return gradients


def _specs(model: keras.Model, batch: int) -> list[tf.TensorSpec]:
    return [tf.TensorSpec((batch, *model.input_shape[1:])), tf.TensorSpec([batch], tf.int32)]


def _curves(name: str, folder: pathlib.Path) -> tuple[Curve, Curve]:
    build, batch, counts = MODELS[name]
    model = models.built(build, "mixed_bfloat16")
    steps = {f"remat_{count}": _step(model, tf.GradientTape, count) for count in counts}
    for share in SHARES:
        tape = functools.partial(accelerator.OUR_TAPE, activation_memory=share)
        steps[f"ours_{100 * share:.0f}"] = _step(model, tape)
    programs = accelerator.compiled_for_h100(
        {
            folder / f"{name.lower()}_{label}.mlir": accelerator.stablehlo_of(
                step, _specs(model, batch)
            )
            for label, step in steps.items()
        }
    )
    points = np.array([(each.scratch, each.seconds) for each in programs])
    return points[: len(counts)] / points[0], points[len(counts) :] / points[0]


def _time_by_hand(curve: Curve, scratch: float) -> str:
    """Between the two nearest choices of blocks."""
    memory, seconds = curve[np.argsort(curve[:, 0])].T
    return "out of reach" if scratch < memory[0] else f"{np.interp(scratch, memory, seconds):.2f}"


def _modelled(out: pathlib.Path) -> None:
    folder = out / "h100"
    folder.mkdir(exist_ok=True)
    figure, axes = plt.subplots(1, len(MODELS), figsize=(9, 3.6), layout="constrained")
    for name, plot in zip(MODELS, axes, strict=True):
        by_hand, ours = _curves(name, folder)
        print_table(
            f"{name} in bfloat16, modelled for an H100, as ratios to the stock tape's plain step",
            [
                "activation_memory",
                "Scratch memory",
                "Roofline time",
                "keras.remat's at that memory",
            ],
            [
                [f"{share:g}", f"{scratch:.2f}", f"{seconds:.2f}", _time_by_hand(by_hand, scratch)]
                for share, (scratch, seconds) in zip(SHARES, ours, strict=True)
            ],
        )
        print("\nkeras.remat:", ", ".join(f"{a:.2f} at {b:.2f}" for a, b in by_hand))
        plot.plot(
            *by_hand.T, "s-", color="gray", label="keras.remat on the first blocks, stock tape"
        )
        plot.plot(*ours.T, "o-", label="activation_memory")
        plot.set(title=name, xlabel="Scratch memory", ylabel="Roofline time", xlim=(0, 1.1))
        plot.grid(alpha=0.3)
    figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("Modelled for an H100 in bfloat16, over the stock tape's plain step")
    figure.savefig(out / "memory.png", dpi=110)


def on_this_machine(name: str, batch: int, share: float, jit_compile: bool) -> Callable[[], Any]:
    warnings.simplefilter("ignore")
    model = models.built(MODELS[name][0], "float32")
    tape = functools.partial(mg.GradientTape, activation_memory=share)
    x, y = models.batch_for(model, batch)
    step = _step(model, tape)
    # Norms stand for the gradients, which are as large at any share.
    norms = tf.function(
        lambda: [tf.norm(each) for each in step(x, y)], jit_compile=jit_compile, autograph=False
    )
    return lambda: [each.numpy() for each in norms()]


def _resident() -> None:
    rows, shares = [], (1, 0.5, 0.25)
    for name, batch in (("Transformer", 4), ("ResNet-50", 16)):
        for jit_compile in (True, False):
            jobs = [(on_this_machine, (name, batch, share, jit_compile)) for share in shares]
            plain, *others = peak_bytes(jobs)
            ratios = [f"{each / plain:.2f}" for each in others]
            rows.append(
                [name, str(batch), "yes" if jit_compile else "no", f"{plain / 2**20:,.0f}", *ratios]
            )
    print_table(
        "The growth of resident memory during a float32 step on this machine's CPU",
        ["Model", "Batch", "XLA", "MiB at 1", *(f"At {share}" for share in shares[1:])],
        rows,
    )


def _traced(model: keras.Model, share: float) -> tuple[float, int]:
    step = _step(model, functools.partial(accelerator.OUR_TAPE, activation_memory=share))
    gc.collect()
    start = time.process_time()
    function = tf.function(step, jit_compile=True, autograph=False)
    graph = function.get_concrete_function(*_specs(model, 32)).graph
    return time.process_time() - start, graph.num_operations()


def _planning(shares: Sequence[float] = (0.5, 0.25, 0.01)) -> None:
    rows = []
    for name, build in (
        ("Transformer", lambda: models.transformer(4, 64)),
        ("Transformer", lambda: models.transformer(44, 64)),
        ("MLP", lambda: models.mlp(*[16] * 120)),
        # In pieces, since Keras can't build a chain of 1,200 layers.
        ("MLP", lambda: keras.Sequential([models.mlp(*[16] * 120) for _ in range(10)])),
    ):
        whole = models.built(build, "mixed_bfloat16")
        model = keras.Sequential([keras.Input(whole.input_shape[1:]), whole])
        runs = [[_traced(model, share) for share in (1, *shares)] for _ in range(3)]
        plain, *others = np.min(runs, 0)[:, 0]
        ratios = [f"{each / plain:.2f}" for each in others]
        rows.append([name, f"{runs[0][0][1]:,}", f"{plain:.1f} s", *ratios])
    print_table(
        "The time of tracing a step for XLA, the best of three, as a ratio to that with no plan",
        ["Model", "Ops", "No plan", *(f"At {share}" for share in shares)],
        rows,
    )


def main(out: pathlib.Path) -> None:
    warnings.filterwarnings("ignore", "activation_memory=.* can't be reached")
    _modelled(out)
    _resident()
    _planning()
