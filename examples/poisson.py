"""A physics-informed network in plain `fit`: the Poisson problem solved by sin πx · sin πy.

One small network is trained by Adam, L-BFGS and Levenberg-Marquardt, and each error is plotted.
"""

import argparse
import math
import pathlib
import time

import keras
import numpy as np
import tensorflow as tf
from matplotlib import colors, pyplot

import mixedgrad as mg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=8000, help="Adam's; the others take a share")
parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
args = parser.parse_args()
keras.config.set_floatx("float64")  # For the data and the loss, as well as the layers.
keras.config.set_dtype_policy("float64")
EPOCHS = 20


def solution(points: np.ndarray) -> np.ndarray:
    return np.prod(np.sin(np.pi * points), axis=1, keepdims=True)


def square(axis: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)


inside, edge = square(np.linspace(0, 1, 32)[1:-1]), square(np.linspace(0, 1, 31))
edge, grid = edge[np.any(edge % 1 == 0, axis=1)], square(np.linspace(0, 1, 101))
# One batch, of 900 points with their Laplacian and 120 with the value 0.
batch = (inside, edge), (-2 * np.pi**2 * solution(inside), np.zeros((len(edge), 1)))
untuned = tf.data.Options()
untuned.autotune.enabled = False  # With it, `fit` can idle after its last step.
data = tf.data.Dataset.from_tensors(batch).repeat().with_options(untuned)


def train(
    optimizer: keras.Optimizer, steps: float, **options: object
) -> tuple[np.ndarray, np.ndarray]:
    """The last error at each point, and the seconds and the relative error after each epoch."""
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(20, activation="tanh") for _ in range(2)]
    u = keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1)])
    x, boundary = keras.Input((2,)), keras.Input((2,))
    model = keras.Model((x, boundary), (mg.layers.Derivative(u, "laplacian")(x), u(boundary)))
    steps = math.ceil(steps / EPOCHS)
    mg.attach(model).compile(optimizer, ("mse", "mse"), steps_per_execution=steps, **options)
    start, curve = time.perf_counter(), []

    def note(epoch: int, logs: dict) -> None:
        error = np.linalg.norm(u(grid) - solution(grid)) / np.linalg.norm(solution(grid))
        curve.append((time.perf_counter() - start, error))

    noting = keras.callbacks.LambdaCallback(on_epoch_end=note)
    model.fit(
        data, epochs=EPOCHS, steps_per_epoch=steps, callbacks=[noting], shuffle=False, verbose=0
    )
    return u(grid).numpy() - solution(grid), np.array(curve)


rate = keras.optimizers.schedules.CosineDecay(1e-2, args.steps)
adam = keras.optimizers.Adam(rate, beta_2=0.95)
runs = {
    # Adam needs the edge to count for more. On a CPU, XLA's Cholesky factorization is slow.
    "Adam": train(adam, args.steps, loss_weights=(1, 100), jit_compile=True),
    "L-BFGS": train(mg.optimizers.LBFGS(), args.steps * 3 / 8, jit_compile=True),
    "Levenberg-Marquardt": train(mg.optimizers.LevenbergMarquardt(), args.steps / 25),
}
figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for name, (_, curve) in runs.items():
    print(f"{name}: relative L2 error {curve[-1, 1]:.1e} after {curve[-1, 0]:.0f} s")
    left.semilogy(*curve.T, label=name)
left.set(xlabel="seconds, with compiling", ylabel="relative L2 error", xlim=0)
left.legend(loc="center right", bbox_to_anchor=(1, 0.38))
errors = runs["Levenberg-Marquardt"][0]
picture = right.imshow(
    errors.reshape(101, 101), "RdBu", colors.CenteredNorm(), origin="lower", extent=(0, 1, 0, 1)
)
right.set_title("error, Levenberg-Marquardt", pad=14)
figure.colorbar(picture)
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "poisson.png", dpi=100)
