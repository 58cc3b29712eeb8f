"""The problem of `examples/poisson.py` at any size, and ways to solve it with TensorFlow.

A solver calls `report` with its weights now and then, until that returns true.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
import scipy.optimize
import tensorflow as tf

import mixedgrad as mg

Report = Callable[[Sequence[np.ndarray]], bool]


def _solution(points: np.ndarray) -> np.ndarray:
    return np.prod(np.sin(np.pi * points), axis=1, keepdims=True)


def _square(axis: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)


def error_of(weights: Sequence[np.ndarray]) -> float:
    a, b, c, d, e, f = map(np.asarray, weights)
    grid = _square(np.linspace(0, 1, 51))
    # After a product by BLAS, its threads would spin and take a core from the next step.
    times = functools.partial(np.einsum, "ij,jk->ik")
    values = times(np.tanh(times(np.tanh(times(grid, a) + b), c) + d), e) + f
    return np.linalg.norm(values - _solution(grid)) / np.linalg.norm(_solution(grid))


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network of two tanh layers, with `side`² points inside and 4 · `side` on the edge."""

    seed: int = 0
    width: int = 20
    side: int = 30
    dtype: str = "float64"

    def batch(self) -> tuple[tuple[np.ndarray, ...], ...]:
        inside = _square(np.linspace(0, 1, self.side + 2)[1:-1])
        edge = _square(np.linspace(0, 1, self.side + 1))
        edge = edge[np.any(edge % 1 == 0, axis=1)]
        both = (inside, edge), (-2 * np.pi**2 * _solution(inside), 0 * edge[:, :1])
        return tf.nest.map_structure(lambda each: each.astype(self.dtype), both)

    def model(self) -> keras.Model:
        keras.config.set_floatx(self.dtype)
        keras.config.set_dtype_policy(self.dtype)
        keras.utils.set_random_seed(self.seed)
        hidden = [keras.layers.Dense(self.width, "tanh") for _ in range(2)]
        u = keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1)])
        x, edge = keras.Input((2,)), keras.Input((2,))
        return keras.Model((x, edge), (mg.layers.Derivative(u, "laplacian")(x), u(edge)))


def in_fit(
    problem: Problem,
    report: Report,
    optimizer: Callable[[], keras.Optimizer],
    every: int,
    xla: bool,
    edge_weight: float = 1,
) -> None:
    model = mg.attach(problem.model())
    losses = ("mse", "mse"), (1, edge_weight)
    model.compile(optimizer(), *losses, steps_per_execution=every, jit_compile=xla)
    options = tf.data.Options()
    options.autotune.enabled = False
    data = tf.data.Dataset.from_tensors(problem.batch()).repeat().with_options(options)

    def note(*_: object, **__: object) -> None:
        model.stop_training = report(model.get_weights())

    noting = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    model.fit(data, steps_per_epoch=10**7, callbacks=[noting], shuffle=False, verbose=0)


def by_scipy(problem: Problem, report: Report) -> None:
    model, (x, y) = problem.model(), tf.nest.map_structure(tf.constant, problem.batch())
    shapes, steps = [each.shape for each in model.weights], []
    sizes = list(map(np.prod, shapes))

    @tf.function(jit_compile=True)
    def loss_and_gradient(point: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        for weight, part in zip(model.weights, tf.split(point, sizes), strict=True):
            weight.assign(tf.reshape(part, weight.shape))
        with mg.GradientTape() as tape:
            loss = sum(tf.reduce_mean((a - b) ** 2) for a, b in zip(model(x), y, strict=True))
        gradients = tape.gradient(loss, model.weights)
        return loss, tf.concat([tf.reshape(each, [-1]) for each in gradients], 0)

    def note(point: np.ndarray) -> None:
        steps.append(None)
        if len(steps) % 50 == 1 and report(model.get_weights()):
            raise StopIteration

    scipy.optimize.minimize(
        lambda point: [each.numpy() for each in loss_and_gradient(point)],
        np.concatenate([each.ravel() for each in model.get_weights()]),
        jac=True,
        method="L-BFGS-B",
        callback=note,
        options={"maxcor": 100, "ftol": 0, "gtol": 0, "maxiter": 10**7, "maxfun": 10**7},
    )
