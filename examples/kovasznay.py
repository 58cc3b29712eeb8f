"""Kovasznay's steady flow behind a grid, which solves the Navier-Stokes equations in closed form.

Levenberg-Marquardt finds the flow from its boundary, and then the viscosity from noisy velocities.
"""

import argparse
import pathlib

import keras
import numpy as np
import tensorflow as tf
from matplotlib import colors, pyplot

import mixedgrad as mg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--points", type=int, default=700, help="where the equations are to hold")
parser.add_argument("--noise", type=float, default=0.01, help="in each measured velocity")
parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
args = parser.parse_args()
keras.config.set_floatx("float64")  # For the data and the loss, as well as the layers.
keras.config.set_dtype_policy("float64")
VISCOSITY, LOW, HIGH = 0.025, np.array([-0.5, -0.5]), np.array([1.0, 1.5])


def solution(points: np.ndarray) -> dict[str, np.ndarray]:
    rate = 0.5 / VISCOSITY - np.sqrt(0.25 / VISCOSITY**2 + 4 * np.pi**2)
    decay, angle = np.exp(rate * points[:, :1]), 2 * np.pi * points[:, 1:]
    u, v = 1 - decay * np.cos(angle), rate / (2 * np.pi) * decay * np.sin(angle)
    return {"u": u, "v": v, "p": (1 - decay**2) / 2}


class Imbalances(keras.layers.Layer):
    """What is left of each equation. The viscosity is a weight, which is frozen if it is known."""

    def __init__(self, viscosity: float, *, is_known: bool) -> None:
        super().__init__(trainable=not is_known)
        self.log_viscosity = self.add_weight((), keras.initializers.Constant(np.log(viscosity)))

    def call(self, value: dict, slope: dict, laplacian: dict) -> dict[str, tf.Tensor]:
        def momentum(name: str, axis: int) -> tf.Tensor:
            carried = value["u"] * slope[name][..., 0] + value["v"] * slope[name][..., 1]
            return carried + slope["p"][..., axis] - tf.exp(self.log_viscosity) * laplacian[name]

        mass = slope["u"][..., 0] + slope["v"][..., 1]
        return {"momentum_x": momentum("u", 0), "momentum_y": momentum("v", 1), "mass": mass}


def train(equations: Imbalances, places: np.ndarray, measured: dict, steps: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = point = keras.Input((2,))
    for _ in range(3):
        hidden = keras.layers.Dense(20, activation="tanh")(hidden)
    flow = keras.Model(point, {name: keras.layers.Dense(1)(hidden) for name in "uvp"})
    x, known = keras.Input((2,)), keras.Input((2,))
    imbalances = equations(*mg.layers.Derivative(flow, ("value", "jacobian", "laplacian"))(x))
    outputs = imbalances | {name: each for name, each in flow(known).items() if name in measured}
    model = mg.attach(keras.Model((x, known), outputs))
    model.compile(mg.optimizers.LevenbergMarquardt(), dict.fromkeys(outputs, "mse"))
    targets = dict.fromkeys(imbalances, np.zeros((args.points, 1))) | measured
    model.fit(
        tf.data.Dataset.from_tensors(((inside, places), targets)).repeat(steps), shuffle=False
    )
    return flow


def rectangle(count: int) -> np.ndarray:
    return np.stack(np.meshgrid(*np.linspace(LOW, HIGH, count).T), -1).reshape(-1, 2)


draw, grid, edge = np.random.default_rng(0), rectangle(101), rectangle(41)
inside = draw.uniform(LOW, HIGH, (args.points, 2))
edge = edge[np.any((edge == LOW) | (edge == HIGH), axis=1)]
found = train(Imbalances(VISCOSITY, is_known=True), edge, solution(edge), args.steps)(grid)
exact = solution(grid)
errors = {
    name: np.linalg.norm(found[name] - each) / np.linalg.norm(each) for name, each in exact.items()
}

sensors = draw.uniform(LOW, HIGH, (300, 2))
noisy = {name: draw.normal(solution(sensors)[name], args.noise) for name in "uv"}
unknown = Imbalances(4 * VISCOSITY, is_known=False)
train(unknown, sensors, noisy, min(args.steps, 30))

print("Relative L2 errors:", ", ".join(f"{name} {each:.1e}" for name, each in errors.items()))
print(f"From noisy velocities: viscosity {np.exp(unknown.log_viscosity):.5f}, for {VISCOSITY}")
figure, (left, right) = pyplot.subplots(1, 2, figsize=(7.5, 3.6), layout="constrained")
u, v = (found[name].numpy().reshape(101, 101) for name in "uv")
left.streamplot(*np.linspace(LOW, HIGH, 101).T, u, v, color=np.hypot(u, v), linewidth=0.8)
left.set(title="the network's flow", aspect="equal")
error, extent = u - exact["u"].reshape(101, 101), np.c_[LOW, HIGH].ravel()
figure.colorbar(right.imshow(error, "RdBu", colors.CenteredNorm(), origin="lower", extent=extent))
right.set_title("error in u", pad=14)
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "kovasznay.png", dpi=100)
