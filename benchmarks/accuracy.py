"""The error of half-precision weight gradients, on mixedgrad's tape and on the stock tape."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mixedgrad as mg
from benchmarks import floor, models
from benchmarks.emulation import EmulatedStockTape
from benchmarks.timing import print_table

Forward = Callable[[tf.Tensor], tf.Tensor]
STOCK_SCALES = [2.0**power for power in (0, 4, 8, 12, 15, 18, 21, 24)]


def cross_entropy(forward: Forward, x: tf.Tensor, y: Any, tape: type) -> tf.Tensor:
    return tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(y, floor.widened(forward(x)))
    )


def _input_gradient(forward: Forward, x: tf.Tensor, tape: type) -> tuple[tf.Tensor, tf.Tensor]:
    with tape() as inner:
        inner.watch(x)
        logits = floor.widened(forward(x))
    direction = np.random.default_rng(1).choice([-1.0, 1.0], logits.shape)
    gradient = inner.gradient(logits, x, tf.cast(direction, logits.dtype))
    return logits, tf.reduce_sum(gradient**2, 1)


def with_jacobian_penalty(forward: Forward, x: tf.Tensor, y: Any, tape: type) -> tf.Tensor:
    logits, squared = _input_gradient(forward, x, tape)
    return cross_entropy(lambda _: logits, x, y, tape) + tf.reduce_mean(squared) / 2


def gradient_penalty(forward: Forward, x: tf.Tensor, y: Any, tape: type) -> tf.Tensor:
    return tf.reduce_mean((tf.sqrt(_input_gradient(forward, x, tape)[1]) - 1) ** 2)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], keras.Model]
    batch: int
    reference: str  # "floor" or "float64".
    loss: Callable[..., tf.Tensor] = cross_entropy
    dtypes: tuple[str, ...] = ("float16", "bfloat16")
    loop_free: Callable[[], keras.Model] | None = None  # The same model, for the floor.


_deep = functools.partial(models.mlp, *[64] * 25, 10, activation="sigmoid")
CASES = [
    Case("Transformer, 2 blocks", models.transformer, 32, "floor"),
    Case("ReLU CNN with batch norm", models.cnn, 32, "floor"),
    Case("LSTM, 200 steps", models.lstm, 16, "floor", loop_free=lambda: models.lstm(unroll=True)),
    Case(
        "tanh MLP, Jacobian penalty",
        lambda: models.mlp(64, 128, 128, 10),
        128,
        "floor",
        with_jacobian_penalty,
    ),
    Case(
        "ReLU MLP, Jacobian penalty",
        lambda: models.mlp(64, 128, 128, 10, activation="relu"),
        128,
        "floor",
        with_jacobian_penalty,
    ),
    Case("24 sigmoid layers", _deep, 64, "float64", dtypes=("float16",)),
    Case(
        "24 sigmoid layers, gradient penalty", _deep, 64, "float64", gradient_penalty, ("float16",)
    ),
    Case("Convolution, 131,072 terms", models.smooth_cnn, 32, "float64"),
    Case("tanh MLP, batch 4,096", lambda: models.mlp(64, 128, 128, 10), 4096, "float64"),
]
_PLOTTED = (("Transformer, 2 blocks", "bfloat16"), ("24 sigmoid layers", "float16"))


class Problem:
    """One case in one dtype, with its reference gradients."""

    def __init__(self, case: Case, dtype: str) -> None:
        self.case, self.model = case, models.built(case.build, f"mixed_{dtype}")
        self.needs_a_scale = dtype == "float16"
        self.x, self.y = models.batch_for(self.model, case.batch)
        if case.reference == "float64":
            self.reference = self.in_precision("float64")
        else:
            model = models.built(case.loop_free or case.build, f"mixed_{dtype}", self.model)
            forward = floor.with_float32_derivatives(model, tf.TensorSpec(self.x.shape))
            self.reference = self._gradients(
                model, forward, tf.GradientTape, tf.constant(self.x), 1.0
            )
        self.is_zero = self._without_true_gradient()

    def _without_true_gradient(self) -> list[bool]:
        """Which weights have none: a key bias, or a bias before batch norm."""
        if self.case.reference == "float64":
            return [not np.any(g) for g in self.reference]
        exact = self.in_precision("float32")
        return [bool(tf.norm(g) <= 1e-5 * tf.linalg.global_norm(exact)) for g in exact]

    def _gradients(
        self, model: keras.Model, forward: Forward, tape: type, x: tf.Tensor, scale: Any
    ) -> list[tf.Tensor]:
        with tape() as recording:
            loss = self.case.loss(forward, x, self.y, tape) * scale
        gradients = recording.gradient(
            loss, [w.value for w in model.trainable_weights], unconnected_gradients="zero"
        )
        return [tf.cast(g, tf.float64) / tf.cast(scale, tf.float64) for g in gradients]

    def in_precision(self, dtype: str) -> list[tf.Tensor]:
        model = models.built(self.case.build, dtype, self.model)
        forward = functools.partial(model, training=True)
        return self._gradients(model, forward, tf.GradientTape, tf.constant(self.x, dtype), 1.0)

    def function(self, tape: type) -> Callable[[Any], list[tf.Tensor]]:
        """From a loss scale to the unscaled gradients."""
        forward = functools.partial(self.model, training=True)
        return lambda scale: self._gradients(self.model, forward, tape, tf.constant(self.x), scale)

    def errors(
        self, gradients: list[tf.Tensor], reference: list[tf.Tensor] | None = None
    ) -> np.ndarray:
        """The relative L2 error of each weight that has a true gradient; inf if not finite."""
        triples = zip(gradients, reference or self.reference, self.is_zero, strict=True)
        errors = [tf.norm(g - exact) / tf.norm(exact) for g, exact, zero in triples if not zero]
        return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)

    def _errors_by_scale(self, tape: Any, scales: list[float], xla: bool) -> list[np.ndarray]:
        compiled = tf.function(self.function(tape), jit_compile=xla, autograph=False)
        function = compiled.get_concrete_function(tf.TensorSpec(()))
        scales = scales if self.needs_a_scale else [1.0]
        return [self.errors(function(tf.constant(scale))) for scale in scales]

    def our_errors(self, kernels: str, *, xla: bool = False) -> np.ndarray:
        """At the worse of no loss scale and a large one."""
        tape = functools.partial(mg.GradientTape, kernels=kernels)
        return np.max(self._errors_by_scale(tape, [1.0, 2.0**20], xla), 0)

    def stock_errors(self, tape: type, *, xla: bool = False) -> np.ndarray:
        """At the loss scale that suits it best."""
        tried = self._errors_by_scale(tape, STOCK_SCALES, xla)
        return min(tried, key=lambda errors: (errors.max(), np.median(errors)))

    def stray_share(self, gradients: list[tf.Tensor]) -> float:
        """The largest gradient that should be zero, as a share of the whole gradient's norm."""
        strays = [
            float(tf.norm(g)) for g, zero in zip(gradients, self.is_zero, strict=True) if zero
        ]
        return max(strays, default=0.0) / float(tf.linalg.global_norm(self.reference))


def _percent(error: float) -> str:
    if error < 1e-5:
        return "<0.001"
    return (
        f"{100 * error:.3g}" if error < 10 else ("NaN" if np.isinf(error) else f"{100 * error:.0f}")
    )


def _plot(by_layer: dict[str, tuple[np.ndarray, np.ndarray]], path: pathlib.Path) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(
        1, len(by_layer), figsize=(10, 3.4), sharey=True, layout="constrained"
    )
    for panel, (title, (ours, stock)) in zip(panels, by_layer.items(), strict=True):
        panel.plot(
            100 * np.minimum(stock, 10), ".-", color="tab:red", label="stock tape, best loss scale"
        )
        panel.plot(100 * ours, ".-", color="tab:blue", label="mixedgrad, no loss scale")
        panel.set(title=title, xlabel="weight, from input to output", yscale="log")
    panels[0].set_ylabel("error of the gradient (%)")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)
    print(f"Error by layer is drawn in {path}")


def _errors_by_path(problem: Problem) -> dict[str, np.ndarray]:
    return {
        "Stock, XLA": problem.stock_errors(tf.GradientTape, xla=True),
        "mixedgrad, XLA": problem.our_errors("emulated", xla=True),
        "Stock, GPU kernels": problem.stock_errors(EmulatedStockTape),
        "mixedgrad, GPU kernels": problem.our_errors("emulated"),
        "Stock, CPU": problem.stock_errors(tf.GradientTape),
        "mixedgrad, CPU": problem.our_errors("float32"),
    }


def main(out: pathlib.Path) -> None:
    tables: dict[str, list[list[str]]] = {"float32": [], "the floor": []}
    by_layer = {}
    for case in CASES:
        for dtype in case.dtypes:
            problem = Problem(case, dtype)
            found = {"the floor": _errors_by_path(problem)} if case.reference == "floor" else {}
            problem.reference = problem.in_precision("float32")
            errors = found["float32"] = _errors_by_path(problem)
            for name, each in found.items():
                tables[name].append([case.name, dtype, *(_percent(e.max()) for e in each.values())])
            if (case.name, dtype) in _PLOTTED:
                by_layer[f"{case.name}, {dtype}"] = errors["mixedgrad, XLA"], errors["Stock, XLA"]
    for name, rows in tables.items():
        title = f"The worst weight's error against {name}, in percent"
        print_table(title, ["Model", "dtype", *errors], rows)
    _plot(by_layer, out / "error_by_layer.png")
