"""Jacobians and per-example gradients beside the stock tape, JAX and PyTorch; and their memory."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mixedgrad as mg
from benchmarks import accelerator, models, peers
from benchmarks.cost import TAPES
from benchmarks.timing import peak_bytes, print_table, race

MLPS = (((3, 128, 128, 256), 64), ((784, 256, 256, 10), 64), ((64, 128, 128, 64), 32))


def _title(sizes: tuple[int, ...], batch: int) -> str:
    return f"{'-'.join(map(str, sizes))}, batch {batch}"


def batch_jacobian(tape: type, model: keras.Model, x: tf.Tensor, **options: Any) -> tf.Tensor:
    with tape() as recording:
        recording.watch(x)
        y = model(x)
    return recording.batch_jacobian(y, x, **options)


def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """Compiled with XLA, and called as a concrete function."""
    tensors = list(map(tf.constant, arguments))
    concrete = tf.function(
        lambda *xs: function(*xs), jit_compile=True, autograph=False
    ).get_concrete_function(*tensors)
    return lambda: concrete(*tensors)


def batch_jacobians(
    model: keras.Model, size: int, jit: bool, with_peers: bool = True
) -> peers.Calls:
    x, _ = models.batch_for(model, size)
    calls = {}
    for name, tape in TAPES.items():
        function = functools.partial(batch_jacobian, tape, model)
        calls[name] = compiled(function, x) if jit else functools.partial(function, tf.constant(x))
    return calls | (peers.calls(model.get_weights(), x) if with_peers else {})


def per_example(model: keras.Model, size: int) -> peers.Calls:
    x, y = models.batch_for(model, size)
    weights = [weight.value for weight in model.weights]

    def losses(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x))

    def stock(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        def one(example: tuple[tf.Tensor, tf.Tensor]) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                loss = losses(example[0][None], example[1][None])
            return tape.gradient(loss, weights)

        return tf.vectorized_map(one, (x, y))

    ours = compiled(lambda x, y: mg.per_example_gradients(losses, weights, x, y), x, y)
    return {"ours": ours, "stock": compiled(stock, x, y)} | peers.calls(model.get_weights(), x, y)


def _row(title: str, calls: peers.Calls) -> list[str]:
    expected = tf.nest.flatten(calls["stock"]())
    for name, call in calls.items():
        for result, reference in zip(tf.nest.flatten(call()), expected, strict=True):
            np.testing.assert_allclose(
                np.asarray(result), reference, rtol=1e-3, atol=1e-5, err_msg=name
            )
    times = race(calls)

    def against(peer: str) -> str:
        best = min((time for name, time in times.items() if name.startswith(peer)), default=None)
        return "" if best is None else f"{times['ours'] / best:.2f}"

    speed_up = times["stock"] / times["ours"]
    return [
        title,
        f"{1e3 * times['ours']:.2f}",
        f"{speed_up:.1f}",
        against("JAX"),
        against("PyTorch"),
    ]


def kernel_jacobian(examples: int, max_bytes: int | None) -> Callable[[], Any]:
    """A CNN's outputs by its kernels: each row's adjoints are as large as the whole batch's."""
    model = models.built(lambda: models.cnn(32, batch_norm=False), "float32")
    x, kernels = tf.constant(models.batch_for(model, examples)[0]), model.weights[:-2:2]

    def call() -> list[tf.Tensor]:
        with (tf.GradientTape if max_bytes is None else mg.GradientTape)() as tape:
            y = model(x)
        return tape.jacobian(
            y, [k.value for k in kernels], **({"max_bytes": max_bytes} if max_bytes else {})
        )

    return call


def large_jacobian(examples: int) -> Callable[[], Any]:
    model = models.built(lambda: models.mlp(784, 256, 256, 100), "float32")
    x = tf.constant(models.batch_for(model, examples)[0])
    return lambda: batch_jacobian(mg.GradientTape, model, x, max_bytes=32 * 2**20)


def _memory() -> None:
    limits, sizes = (None, 256 * 2**20, 32 * 2**20), (100, 1000)
    jobs = [(kernel_jacobian, (16, limit)) for limit in limits] + [
        (large_jacobian, (n,)) for n in sizes
    ]
    peaks = [f"{peak / 2**20:.0f}" for peak in peak_bytes(jobs)]
    times = race({str(n): large_jacobian(n) for n in sizes}, 0)
    titles = ["stock tape", "default max_bytes", "max_bytes 32 MiB"]
    rows = [
        [f"CNN by its kernels, {title}", "3", peak, ""]
        for title, peak in zip(titles, peaks, strict=False)
    ]
    rows += [
        [
            f"784-256-256-100, batch {n}, max_bytes 32 MiB",
            f"{n * 78400 * 4 / 2**20:.0f}",
            peak,
            f"{times[str(n)] / times[str(sizes[0])]:.1f}",
        ]
        for n, peak in zip(sizes, peaks[3:], strict=True)
    ]
    print_table(
        "Memory of eager Jacobians", ["Work", "Result (MiB)", "Peak (MiB)", "Relative time"], rows
    )


def _speed() -> None:
    def mlp(*sizes: int) -> keras.Model:
        return models.built(lambda: models.mlp(*sizes), "float32")

    small_cnn = models.built(lambda: models.cnn(16, 8, batch_norm=False), "float32")
    rows = [
        _row(
            "Eager, 784-256-256-10, batch 64",
            batch_jacobians(mlp(784, 256, 256, 10), 64, False, False),
        ),
        _row("Eager, small CNN, batch 32", batch_jacobians(small_cnn, 32, False, False)),
        _row("XLA, 1-1, batch 1: the cost of a call", batch_jacobians(mlp(1, 1), 1, True)),
        *(
            _row(f"XLA, {_title(sizes, batch)}", batch_jacobians(mlp(*sizes), batch, True))
            for sizes, batch in MLPS
        ),
        _row(
            "XLA, per-example gradients, 64-128-128-10, batch 256",
            per_example(mlp(64, 128, 128, 10), 256),
        ),
    ]
    header = ["Work", "ms", "Times faster than stock", "Time over JAX's", "Time over PyTorch's"]
    print_table("Batch Jacobians and per-example gradients", header, rows)


def _same_program(sizes: tuple[int, ...], batch: int) -> peers.Calls:
    model = models.built(lambda: models.mlp(*sizes), "float32")
    x, weights = models.batch_for(model, batch)[0], model.get_weights()

    def jacobian(x: tf.Tensor, *given: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope(list(zip(model.weights, given, strict=True))):
            return batch_jacobian(mg.GradientTape, model, x)

    text = accelerator.stablehlo_of(jacobian, list(map(tf.constant, (x, *weights))))
    return peers.jax_calls(weights, x, None) | {
        "ours": compiled(functools.partial(batch_jacobian, mg.GradientTape, model), x),
        "moved": peers.on_jax_runtime(text, x, *weights),
    }


def _bare_product() -> peers.Calls:
    random = np.random.default_rng(0)
    operands = [
        random.normal(size=size).astype("float32") / 16 for size in ((640, 256), (256, 784))
    ]
    text = accelerator.stablehlo_of(lambda a, b: a @ b, list(map(tf.constant, operands)))
    return {
        "JAX": peers.jitted(lambda a, b: a @ b, *operands),
        "ours": compiled(tf.matmul, *operands),
        "moved": peers.on_jax_runtime(text, *operands),
    }


def runtimes() -> None:
    """How much of the gap to JAX is the program's, and how much the runtime's."""
    works = {_title(*each): _same_program(*each) for each in MLPS}
    rows = []
    for title, calls in (works | {"A bare product, 640 by 256 by 784": _bare_product()}).items():
        for name, call in calls.items():
            found = tf.nest.flatten(call())[0]
            np.testing.assert_allclose(found, calls["ours"](), 1e-3, 1e-5, err_msg=name)
        times = race(calls, 4)
        best = min(time for name, time in times.items() if name.startswith("JAX"))
        rows.append([title, *(f"{times[name] / best:.2f}" for name in ("ours", "moved"))])
    header = ["Work", "On TensorFlow's runtime", "On JAX's runtime"]
    print_table("Our compiled program's time over that of JAX's own", header, rows)


def main(out: pathlib.Path) -> None:
    _speed()
    runtimes()
    _memory()
