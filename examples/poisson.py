"""A physics-informed network in plain `fit`: the Poisson problem solved by sin πx · sin πy."""

import argparse
import pathlib

import keras
import numpy as np
import tensorflow as tf
from matplotlib import colors, pyplot

import mixedgrad as mg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=8000)
parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
args = parser.parse_args()
BATCH = 64


def solution(points: tf.Tensor) -> tf.Tensor:
    return tf.reduce_prod(tf.sin(np.pi * points), axis=1, keepdims=True)


def sample(step: tf.Tensor) -> tuple[tuple[tf.Tensor, ...], tuple[tf.Tensor, ...]]:
    """Points inside the unit square with their Laplacian, and on its edge with the value 0."""
    inside, edge = tf.unstack(tf.random.stateless_uniform([2, BATCH, 2], [step, 0]))
    edge = tf.where(np.tile(np.eye(2, dtype=bool), (BATCH // 2, 1)), tf.round(edge), edge)
    return (inside, edge), (-2 * np.pi**2 * solution(inside), tf.zeros((BATCH, 1)))


def train(policy: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    u = keras.Sequential(
        [
            keras.Input((2,), dtype="float32"),
            keras.layers.Rescaling(2.0, offset=-1.0, dtype="float32"),
            *(keras.layers.Dense(64, activation="tanh") for _ in range(3)),
            keras.layers.Dense(1, dtype="float32"),
        ]
    )
    inside, edge = keras.Input((2,)), keras.Input((2,))
    model = keras.Model((inside, edge), (mg.layers.Derivative(u, "laplacian")(inside), u(edge)))
    rate = keras.optimizers.schedules.CosineDecay(6e-3, args.steps)
    model.compile(
        keras.optimizers.Adam(rate, beta_2=0.95),
        loss=("mse", "mse"),
        loss_weights=(1.0, 100.0),
        steps_per_execution=min(50, args.steps),
        jit_compile=True,
    )
    options = tf.data.Options()
    options.autotune.enabled = False  # With it, `fit` can idle after its last step.
    data = tf.data.Dataset.range(args.steps).map(sample).with_options(options)
    mg.attach(model).fit(data, shuffle=False)
    return u


axis = np.linspace(0, 1, 101, dtype="float32")
grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
figure, panels = pyplot.subplots(1, 3, figsize=(10, 2.9), layout="constrained")
lines = []
for panel, policy in zip(panels[1:], ("float32", "mixed_float16"), strict=True):
    predicted = train(policy)(grid).numpy()
    error = predicted - solution(grid).numpy()
    lines.append(
        f"{policy}: relative L2 error {np.linalg.norm(error) / np.linalg.norm(solution(grid)):.3%}"
    )
    picture = panel.imshow(
        error.reshape(101, 101), "RdBu", colors.CenteredNorm(), origin="lower", extent=(0, 1, 0, 1)
    )
    panel.set_title(f"error, {policy}")
    figure.colorbar(picture)
figure.colorbar(panels[0].imshow(predicted.reshape(101, 101), origin="lower", extent=(0, 1, 0, 1)))
panels[0].set_title("network, mixed_float16")
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "poisson.png", dpi=100)
print("\n".join(lines))
