"""Derivative losses and a recurrent layer's Jacobian under XLA, beside JAX's fastest ways."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import folx
import jax
import keras
import numpy as np
import tensorflow as tf
from jax import numpy as jnp
from jax.experimental import jet

import mixedgrad as mg
from benchmarks import models
from benchmarks.jacobians import batch_jacobian, compiled
from benchmarks.peers import Calls, forward, jitted
from benchmarks.timing import peak_bytes, print_table, race

SHAPES = ((2, 64, 4096), (10, 128, 512), (50, 128, 256))  # Inputs, width and batch.
_NORM = functools.partial(keras.layers.LayerNormalization, center=False, scale=False)
# Each in Keras and in JAX.
ACTIVATIONS = {
    "tanh": (lambda: keras.activations.tanh, jnp.tanh),
    "GELU": (lambda: keras.activations.gelu, functools.partial(jax.nn.gelu, approximate=False)),
    "sine": (lambda: tf.sin, jnp.sin),
    "layer norm and tanh": (
        lambda: keras.Sequential([_NORM(), keras.layers.Activation("tanh")]),
        lambda x: jnp.tanh(jax.nn.standardize(x, epsilon=1e-3)),
    ),
}
Residual = Callable[[Any, Any], Any]  # From a network and a batch.


def _network(
    inputs: int, width: int, batch: int, activation: str = "tanh"
) -> tuple[keras.Model, np.ndarray]:
    sizes, make = (inputs, width, width, width, 1), ACTIVATIONS[activation][0]
    model = models.built(lambda: models.mlp(*sizes, activation=make()), "float32")
    return model, models.batch_for(model, batch)[0]


def _step(residual: Residual, model: keras.Model, x: np.ndarray, tape: Any) -> Callable[[], Any]:
    """The gradient of the mean squared residual. No derivative depends on the last bias."""

    def gradients(x: tf.Tensor) -> list[tf.Tensor]:
        with tape() as recording:
            loss = tf.reduce_mean(tf.square(residual(model, x)))
        return recording.gradient(loss, [weight.value for weight in model.weights[:-1]])

    return compiled(gradients, x)


def _jax_step(
    residual: Residual, model: keras.Model, x: np.ndarray, activation: str = "tanh"
) -> Callable[[], Any]:
    def loss(weights: Any, x: Any) -> Any:
        network = functools.partial(forward, [*weights, 0.0], tanh=ACTIVATIONS[activation][1])
        return jnp.mean(residual(network, x) ** 2)

    return jitted(jax.grad(loss), model.get_weights()[:-1], x)


def _laplacian(f: Any, x: tf.Tensor, **options: Any) -> tf.Tensor:
    return mg.derivatives(f, x, "laplacian", **options)


def _nested_laplacian(f: Any, x: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            u = f(x)
        slopes = inner.gradient(u, x)
    return tf.linalg.trace(outer.batch_jacobian(slopes, x))


def _folx(threshold: int, f: Any, x: Any) -> Any:
    return jax.vmap(folx.forward_laplacian(f, threshold))(x).laplacian


def laplacians(shape: tuple[int, int, int], activation: str = "tanh") -> Calls:
    model, x = _network(*shape, activation)
    return {
        "ours": _step(_laplacian, model, x, mg.GradientTape),
        "nested": _step(_nested_laplacian, model, x, tf.GradientTape),
        "JAX, dense": _jax_step(functools.partial(_folx, 0), model, x, activation),
        "JAX, sparse": _jax_step(functools.partial(_folx, 6), model, x, activation),
    }


def _nested_partial(tape: Any, order: int, f: Any, x: tf.Tensor) -> tf.Tensor:
    if not order:
        return f(x)
    with tape() as recording:
        recording.watch(x)
        y = _nested_partial(tape, order - 1, f, x)
    return recording.gradient(y, x)[:, :1]


def _jet(f: Any, x: Any) -> Any:
    zeros = jnp.zeros_like(x)
    return jet.jet(f, (x,), ([zeros.at[:, 0].set(1), zeros, zeros, zeros],))[1][3]


def fourth_derivatives() -> Calls:
    model, x = _network(2, 64, 1024)
    nested = {
        f"nested, {name}": _step(functools.partial(_nested_partial, tape, 4), model, x, tape)
        for name, tape in (("stock", tf.GradientTape), ("ours", mg.GradientTape))
    }
    return nested | {
        "ours": _step(lambda f, x: mg.partials(f, x, [(0,) * 4])[0], model, x, mg.GradientTape),
        "JAX": _jax_step(_jet, model, x),
    }


def _jax_lstm(weights: Any, x: Any) -> Any:
    kernel, recurrent, bias = weights

    def turn(state: Any, projected: Any) -> Any:
        i, f, g, o = jnp.split(projected + state[0] @ recurrent, 4)
        cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(cell), cell), None

    start = jnp.zeros(len(recurrent))
    return jax.lax.scan(turn, (start, start), x @ kernel + bias)[0][0]


def lstm_jacobians(features: int = 8) -> Calls:
    layers = [keras.Input((50, features)), keras.layers.LSTM(32)]
    model = models.built(lambda: keras.Sequential(layers), "float32")
    x = models.batch_for(model, 32)[0]
    in_jax = {
        f"JAX, {mode.__name__}": jax.vmap(mode(_jax_lstm, 1), (None, 0))
        for mode in (jax.jacrev, jax.jacfwd)
    }
    return {"ours": compiled(functools.partial(batch_jacobian, mg.GradientTape, model), x)} | {
        name: jitted(function, model.get_weights(), x) for name, function in in_jax.items()
    }


def _row(title: str, calls: Calls) -> list[str]:
    expected = tf.nest.flatten(calls["ours"]())
    for name, call in calls.items():
        for result, ours in zip(tf.nest.flatten(call()), expected, strict=True):
            np.testing.assert_allclose(result, ours, atol=1e-3 * np.abs(ours).max(), err_msg=name)
    times = race(calls, 8)

    def over(peer: str) -> str:
        found = [time for name, time in times.items() if name.startswith(peer)]
        return f"{times['ours'] / min(found):.2f}" if found else ""

    return [title, f"{1e3 * times['ours']:.1f}", over("JAX"), over("nested")]


def wide_step(max_bytes: float, samples: int | None) -> Callable[[], Any]:
    residual = functools.partial(_laplacian, max_bytes=max_bytes, samples=samples)
    return _step(residual, *_network(1000, 128, 256), mg.GradientTape)


def _memory() -> None:
    settings = {
        "Exact, no limit": (np.inf, None),
        "Exact, the default 256 MiB": (2**28, None),
        "Exact, 32 MiB": (2**25, None),
        "16 samples": (2**28, 16),
    }
    peaks = peak_bytes([(wide_step, each) for each in settings.values()])
    times = race({name: wide_step(*each) for name, each in settings.items()}, 0)
    print_table(
        "A step on the Laplacian of 1,000 inputs, width 128, batch 256",
        ["", "Peak (MiB)", "Relative time"],
        [
            [name, f"{peak / 2**20:,.0f}", f"{times[name] / times['Exact, no limit']:.2f}"]
            for name, peak in zip(settings, peaks, strict=True)
        ],
    )


def speed() -> None:
    rows = [
        _row("Laplacian: {} inputs, width {}, batch {:,}".format(*shape), laplacians(shape))
        for shape in SHAPES
    ]
    rows += [
        _row(f"Laplacian: the second, with {name}", laplacians(SHAPES[1], name))
        for name in list(ACTIVATIONS)[1:]
    ]
    rows.append(_row("Fourth derivative: 2 inputs, width 64, batch 1,024", fourth_derivatives()))
    rows.append(_row("batch_jacobian of LSTM(32): 50 steps of 8, batch 32", lstm_jacobians()))
    header = ["Work", "ms", "Over JAX's time", "Over nested tapes'"]
    print_table("Training steps on a derivative, and a recurrent Jacobian", header, rows)


def main(out: pathlib.Path) -> None:
    speed()
    _memory()
