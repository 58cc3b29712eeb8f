"""Jacobian regularization, after Hoffman, Roberts and Yaida (2019), on a folder of IDX files."""

import argparse
import pathlib
import sys

import idx
import keras
import numpy as np
import tensorflow as tf
from matplotlib import pyplot

import mixedgrad as mg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=pathlib.Path, default=idx.FASHION_MNIST)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--strength", type=float, default=0.1)
parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
args = parser.parse_args()

try:
    (x, y), (x_test, y_test) = idx.load(args.data, "train"), idx.load(args.data, "t10k")
except idx.DataError as error:
    sys.exit(str(error))
# The network and its Jacobian see standardized pixels. Perturbations are sized on [0, 1] pixels.
mean, deviation = float(x.mean()), float(x.std())
NOISE, RADII = [0, 0.1, 0.2, 0.3, 0.4, 0.5], [0, 0.02, 0.04, 0.06, 0.08, 0.1]
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def standardized(pixels: np.ndarray) -> np.ndarray:
    return (pixels - mean) / deviation


def train(policy: str, strength: float) -> keras.Model:
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    network = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            keras.layers.Flatten(),
            keras.layers.Dense(200, activation="relu"),
            keras.layers.Dense(200, activation="relu"),
            keras.layers.Dense(int(max(y.max(), y_test.max())) + 1),
        ]
    )
    wrapped = mg.layers.JacobianPenalty(network, strength, name="penalty") if strength else network
    model = keras.Sequential([keras.Input(x.shape[1:]), wrapped])
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9, weight_decay=5e-4)
    model.compile(optimizer, loss, metrics=["accuracy"], steps_per_execution=32, jit_compile=True)
    mg.attach(model).fit(standardized(x), y, batch_size=64, epochs=args.epochs)
    return network


def accuracy(network: keras.Model, pixels: np.ndarray) -> float:
    return float(np.mean(np.argmax(network(standardized(pixels)), 1) == y_test))


def with_noise(size: float) -> np.ndarray:
    noise = np.random.default_rng(0).normal(0, size, x_test.shape).astype("float32")
    return np.clip(x_test + noise, 0, 1)


def with_pgd(network: keras.Model, radius: float, steps: int = 10) -> np.ndarray:
    """Projected gradient ascent on the loss, within `radius` of each pixel."""
    slope = tf.function(mg.grad(lambda pixels: loss(y_test, network(standardized(pixels)))))
    low, high = np.maximum(x_test - radius, 0), np.minimum(x_test + radius, 1)
    pixels = x_test
    for _ in range(steps if radius else 0):
        pixels = np.clip(pixels + radius / 4 * np.sign(slope(pixels)), low, high)
    return pixels


figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
lines = [f"{'':30}   clean   ‖J‖_F   noise {NOISE[3]}   PGD {RADII[3]}"]
for policy, style in (("float32", "-"), ("mixed_float16", "x--")):
    for strength, color in ((0, "tab:red"), (args.strength, "tab:blue")):
        label = f"{policy}, {'with' if strength else 'no'} penalty"
        print(label)
        network = train(policy, strength)
        squared = mg.penalties.squared_jacobian_norm(network, standardized(x_test[:2000]))
        noisy = [accuracy(network, with_noise(size)) for size in NOISE]
        perturbed = [accuracy(network, with_pgd(network, radius)) for radius in RADII]
        lines.append(
            f"{label:30}{noisy[0]:8.1%}{np.sqrt(squared).mean():8.2f}{noisy[3]:12.1%}{perturbed[3]:11.1%}"
        )
        left.plot(NOISE, noisy, style, color=color, label=label)
        right.plot(RADII, perturbed, style, color=color)

left.set(xlabel="standard deviation of the noise", ylabel="held-out accuracy")
right.set(xlabel="radius of the PGD perturbation")
left.legend(frameon=False)
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "jacobian_regularization.png", dpi=100)
print("\n".join(lines))
