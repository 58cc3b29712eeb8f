"""WGAN-GP (Gulrajani and others, 2017) under mixed_float16, on mixedgrad and on the stock tape."""

import argparse
import pathlib

import keras
import numpy as np
import scipy.linalg
import tensorflow as tf
from matplotlib import pyplot
from sklearn.datasets import load_digits

import mixedgrad as mg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=600)
parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
args = parser.parse_args()

images = (load_digits().data / 8 - 1).astype("float32")
LATENT, CRITIC_STEPS, BATCH = 16, 3, 64
keras.config.set_dtype_policy("mixed_float16")


def network(inputs: int, outputs: int, activation: str | None) -> keras.Model:
    hidden = [keras.layers.Dense(128, "leaky_relu") for _ in range(2)]
    last = keras.layers.Dense(outputs, activation, dtype="float32")
    return keras.Sequential([keras.Input((inputs,)), *hidden, last])


def stock_gradient_norm(critic: keras.Model, x: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch(x)
        scores = critic(x)
    return tf.norm(tape.gradient(scores, x), axis=1)


class WGAN(keras.Model):
    """Each network has its own wrapped optimizer, and each loss goes through its `scale_loss`."""

    def __init__(self, ours: bool) -> None:
        super().__init__()
        self.generator, self.critic = network(LATENT, 64, "tanh"), network(64, 1, None)
        wrapper = mg.LossScaleOptimizer if ours else keras.optimizers.LossScaleOptimizer
        self.generator_optimizer = wrapper(keras.optimizers.Adam(5e-4, 0.5, 0.9))
        self.critic_optimizer = wrapper(keras.optimizers.Adam(5e-4, 0.5, 0.9))
        self.gradient_norm = mg.penalties.gradient_norm if ours else stock_gradient_norm
        self.seeds = keras.random.SeedGenerator(0)
        self.distance = keras.metrics.Mean(name="distance")
        self.built = True

    def sample(self, count: int) -> tf.Tensor:
        return self.generator(
            keras.random.normal((count, LATENT), dtype="float32", seed=self.seeds)
        )

    def train_step(self, batch: tf.Tensor) -> dict[str, tf.Tensor]:
        for real in tf.split(batch, CRITIC_STEPS):
            fake = self.sample(BATCH)
            between = mg.penalties.interpolate(real, fake, seed=self.seeds)
            with tf.GradientTape() as tape:
                distance = tf.reduce_mean(self.critic(real)) - tf.reduce_mean(self.critic(fake))
                penalty = tf.reduce_mean((self.gradient_norm(self.critic, between) - 1) ** 2)
                loss = self.critic_optimizer.scale_loss(10 * penalty - distance)
            weights = self.critic.trainable_weights
            self.critic_optimizer.apply(tape.gradient(loss, weights), weights)
        with tf.GradientTape() as tape:
            loss = self.generator_optimizer.scale_loss(
                -tf.reduce_mean(self.critic(self.sample(BATCH)))
            )
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(loss, weights), weights)
        self.distance.update_state(distance)
        return self.get_metrics_result()


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Between Gaussians fitted to the pixels."""
    a, b = (np.cov(each, rowvar=False) + 1e-6 * np.eye(64) for each in (first, second))
    shift = np.sum((first.mean(0) - second.mean(0)) ** 2)
    return float(shift + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real))


samples, lines = {"real digits": images}, []
for name, ours in (("mixedgrad", True), ("stock tape", False)):
    keras.utils.set_random_seed(0)
    data = tf.data.Dataset.from_tensor_slices(images).shuffle(len(images)).repeat(args.epochs)
    gan = WGAN(ours)
    gan.compile(optimizer=None, steps_per_execution=50, jit_compile=True)
    (mg.attach(gan) if ours else gan).fit(
        data.batch(CRITIC_STEPS * BATCH, drop_remainder=True), shuffle=False
    )
    samples[name] = gan.sample(len(images)).numpy()
    lines.append(
        f"{name}: Fréchet distance {frechet_distance(samples[name], images):.2f}, "
        f"{int(gan.critic_optimizer.iterations.numpy())} critic updates"
    )

figure, panels = pyplot.subplots(1, 3, figsize=(9, 2.4), layout="constrained")
for panel, (name, pictures) in zip(panels, samples.items(), strict=True):
    framed = np.pad(
        pictures[:40].reshape(5, 8, 8, 8), [(0, 0)] * 2 + [(1, 1)] * 2, constant_values=-1
    )
    panel.imshow(np.block([list(row) for row in framed]), cmap="gray_r")
    panel.set_title(name)
    panel.set_axis_off()
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "wgan_gp.png", dpi=100)
print("\n".join(lines))
