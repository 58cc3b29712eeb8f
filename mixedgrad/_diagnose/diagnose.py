"""`diagnose`: one batch's gradients in half precision, beside those in float32."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mixedgrad import _tape_options
from mixedgrad._diagnose.report import LIMITS, Report, Row
from mixedgrad._dtypes import HALF, widen
from mixedgrad._jacobians.linear import Linearization
from mixedgrad._notices import silenced
from mixedgrad._sources import Structure
from mixedgrad._tape import GradientTape, record_of
from mixedgrad._tf import keras_internals
from mixedgrad._tf.runtime import StockTape

# Noise is drawn in the compute dtype, so the same seed would give each precision another mask.
_NOISE = {"rate", "dropout", "recurrent_dropout", "stddev"}
# A gradient below this share of the whole counts as zero: a key bias, a bias before batch norm.
_NEGLIGIBLE = 1e-5


@contextlib.contextmanager
def _without_noise(model: keras.Model) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for layer in keras_internals.all_layers(model):
            for name in _NOISE & vars(layer).keys():
                if hasattr(layer, "seed_generator") and isinstance(vars(layer)[name], float):
                    undo.callback(setattr, layer, name, getattr(layer, name))
                    setattr(layer, name, 0.0)
        yield


@contextlib.contextmanager
def _in_float32(model: keras.Model) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for layer in keras_internals.all_layers(model):
            if tf.as_dtype(layer.compute_dtype) in HALF:
                policy = keras_internals.float32_compute_policy(layer.variable_dtype)
                undo.callback(
                    keras_internals.swap_policy, layer, keras_internals.swap_policy(layer, policy)
                )
        yield


@contextlib.contextmanager
def _watching_outputs(
    model: keras.Model, see: Callable[[keras.Layer, Any], None]
) -> Iterator[None]:
    def call(layer: keras.Layer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        see(layer, outputs)
        return outputs

    with contextlib.ExitStack() as undo:
        for layer in keras_internals.all_layers(model):
            if "call" in vars(layer):
                undo.callback(keras_internals.set_untracked, layer, "call", layer.call)
            else:
                undo.callback(vars(layer).pop, "call")
            keras_internals.set_untracked(layer, "call", functools.partial(call, layer, layer.call))
        yield


@dataclasses.dataclass(frozen=True)
class _Batch:
    model: keras.Model
    x: Any
    y: Any

    @contextlib.contextmanager
    def stateless(self) -> Iterator[None]:
        # Regularizers read only what is mapped.
        mapping = [(weight, weight.value) for weight in self.model.weights]
        with keras.StatelessScope(mapping, collect_losses=True), _without_noise(self.model):
            yield

    def loss(self) -> tf.Tensor:
        training = (
            {"training": True} if keras_internals.takes_argument(self.model, "training") else {}
        )
        predictions = self.model(self.x, **training)
        return widen(self.model.compute_loss(self.x, self.y, predictions))

    def ours(self, kernels: str) -> list[np.ndarray | None]:
        """Gradients before any rounding to a half variable's dtype."""
        options = {"kernels": kernels, "check_numerics": False}  # For the penalties' tapes too.
        with _tape_options.by_default(options), self.stateless(), GradientTape() as tape:
            loss = self.loss()
        leaves = Structure(loss).leaves, Structure(self.model.trainable_weights).leaves
        return _arrays(Linearization.of(record_of(tape), *leaves).pull_back(tf.ones_like(loss)), 1)

    def stock(self, scale: float) -> list[np.ndarray | None]:
        with silenced(), self.stateless(), StockTape() as tape:
            loss = self.loss() * scale
        return _arrays(tape.gradient(loss, self.model.trainable_weights), scale)


def _arrays(gradients: list[Any], scale: float) -> list[np.ndarray | None]:
    return [
        None if g is None else tf.convert_to_tensor(g).numpy().astype(np.float64) / scale
        for g in gradients
    ]


def _stock_gradients(batch: _Batch, dtype: tf.DType) -> tuple[list[np.ndarray | None], float]:
    """At the scale that Keras's wrapper would settle on: 2¹⁵, halved until nothing overflows."""
    scale = 2.0**15 if dtype == tf.float16 else 1.0
    while True:
        gradients = batch.stock(scale)
        if scale == 1 or all(g is None or np.isfinite(g).all() for g in gradients):
            return gradients, scale
        scale /= 2


def _row(path: str, exact: Any, measured: tuple[Any, ...], whole: float, dtype: tf.DType) -> Row:
    if exact is None:
        return Row(path, np.nan, np.nan, np.nan, 0.0, 0.0, (0.0, 0.0, 0.0), negligible=True)
    norm = float(np.linalg.norm(exact))
    negligible = norm <= _NEGLIGIBLE * whole and (norm == 0 or _is_cancellation(exact, measured[2]))
    divisor = (whole if negligible else norm) or 1.0
    error, stock_error, floor = (
        float(np.linalg.norm((0 if g is None else g) - exact)) / divisor for g in measured
    )
    sizes = np.abs(exact[exact != 0])
    smallest, _, largest = LIMITS[dtype.name]
    underflow = float(np.sum(sizes < smallest / 2)) / exact.size
    overflow = float(np.sum(sizes > largest)) / exact.size
    spread = tuple(map(float, np.percentile(sizes, [1, 50, 100]) if sizes.size else np.zeros(3)))
    return Row(path, error, stock_error, floor, underflow, overflow, spread, negligible)


def _is_cancellation(exact: np.ndarray, floor: np.ndarray) -> bool:
    """A vanishing gradient agrees between precisions; what is left of a cancellation doesn't."""
    return not np.linalg.norm(floor - exact) < 0.5 * np.linalg.norm(exact)


def diagnose(model: keras.Model, x: Any, y: Any = None, *, kernels: str = "auto") -> Report:
    """Answers "is this model safe in half precision?" from one batch, and changes nothing.

    It differentiates the compiled loss in training mode, with dropout and noise layers off.

    Args:
        model: A built and compiled model, under the half policy that it would train with.
        x: A batch of inputs.
        y: Its targets.
        kernels: As for `GradientTape`. "emulated" gives the error that a GPU would.

    Returns:
        A report to print, show in a notebook or `.plot()`. Its `.rows` have the numbers.
    """
    _tape_options.require_valid({"kernels": kernels})
    if not isinstance(model, keras.Model) or not model.compiled or not model.built:
        raise ValueError(
            f"diagnose needs a built and compiled Keras model. Received: {model!r:.200}. "
            "Call the model on a batch, and then compile() it with its loss."
        )
    batch = _Batch(
        model,
        *(
            tf.nest.map_structure(
                lambda v: v if v is None else keras.ops.convert_to_tensor(v), each
            )
            for each in (x, y)
        ),
    )
    dtypes = {
        id(layer): tf.as_dtype(layer.compute_dtype) for layer in keras_internals.all_layers(model)
    }
    dtype = next(
        (half for half in (tf.float16, tf.bfloat16) if half in dtypes.values()), tf.float32
    )
    peaks: dict[str, float] = {}

    def see(layer: keras.Layer, outputs: Any) -> None:
        floats = [
            t
            for t in tf.nest.flatten(outputs)
            if isinstance(t, tf.Tensor) and t.dtype.is_floating and not tf.is_symbolic_tensor(t)
        ]
        peak = max((float(np.abs(t.numpy()).max(initial=0)) for t in floats), default=0)
        if (
            dtypes[id(layer)] in HALF
            and peak > float(dtypes[id(layer)].max)
            and not isinstance(layer, keras.Model)
        ):
            peaks[layer.path or layer.name] = max(peak, peaks.get(layer.path or layer.name, 0))

    with _in_float32(model), _watching_outputs(model, see):
        exact = batch.ours("float32")
    stock, scale = _stock_gradients(batch, dtype)
    columns = zip(batch.ours(kernels), stock, batch.ours("float32"), strict=True)
    whole = float(np.sqrt(sum(np.sum(g**2) for g in exact if g is not None)))
    with np.errstate(invalid="ignore", over="ignore"):
        rows = [
            _row(weight.path, reference, measured, whole, dtype)
            for weight, reference, measured in zip(
                model.trainable_weights, exact, columns, strict=True
            )
        ]
    return Report(rows, dtype.name, scale, peaks)
