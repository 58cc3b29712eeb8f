"""A third derivative in plain `fit`: a soliton of the KdV equation, u_t + 6 u u_x + u_xxx = 0.

The network is given the wave at t = 0 and at both ends, and has to work out how it travels.
"""

import argparse
import pathlib

import keras
import numpy as np
import tensorflow as tf
from matplotlib import pyplot

import mixedgrad as mg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
args = parser.parse_args()
if args.steps < 1:
    parser.error(f"--steps must be at least 1. Received: {args.steps}")
BATCH, EDGE = 256, 6.0


def soliton(x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
    return 2 / tf.cosh(x - 4 * t + 2) ** 2


def sample(step: tf.Tensor) -> tuple[tuple[tf.Tensor, ...], tuple[tf.Tensor, ...]]:
    """Points inside with a residual of 0, and on the three known sides with the wave's height."""
    x, t, x_known, t_known = tf.unstack(tf.random.stateless_uniform([4, BATCH, 1], [step, 0]))
    x, x_known = EDGE * (2 * x - 1), EDGE * (2 * x_known - 1)
    at_start = tf.range(BATCH)[:, None] < 3 * BATCH // 4
    x_known = tf.where(at_start, x_known, EDGE * tf.sign(x_known))
    t_known = tf.where(at_start, 0.0, t_known)
    return (x, t, x_known, t_known), (tf.zeros_like(x), soliton(x_known, t_known))


def train(policy: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    x, t, x_known, t_known = (keras.Input((1,)) for _ in range(4))
    hidden = keras.layers.Concatenate(dtype="float32")([x / 2, 2 * t - 1])
    for _ in range(3):
        hidden = keras.layers.Dense(32, activation="tanh")(hidden)
    wave = keras.Model((x, t), keras.layers.Dense(1, dtype="float32")(hidden))

    # Input 0 is x, and input 1 is t.
    u, u_t, u_x, u_xxx = mg.layers.Partials(wave, [(), (1,), (0,), (0, 0, 0)])((x, t))
    residual = u_t + 6 * u * u_x + u_xxx
    model = keras.Model((x, t, x_known, t_known), (residual, wave((x_known, t_known))))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-2, args.steps), 0.9, 0.99),
        loss=("mse", "mse"),
        loss_weights=(1.0, 30.0),
        steps_per_execution=min(100, args.steps),
        jit_compile=True,
    )
    options = tf.data.Options()
    options.autotune.enabled = False  # With it, `fit` can idle after its last step.
    data = tf.data.Dataset.range(args.steps).map(sample).with_options(options)
    mg.attach(model).fit(data, shuffle=False)
    return wave


places, times = (
    np.linspace(-EDGE, EDGE, 201, dtype="float32"),
    np.linspace(0, 1, 51, dtype="float32"),
)
grid = tuple(each.reshape(-1, 1) for each in np.meshgrid(places, times))
exact = soliton(*grid).numpy().reshape(len(times), -1)
figure, panels = pyplot.subplots(1, 2, figsize=(9, 2.8), layout="constrained", sharey=True)
lines = []
for panel, policy in zip(panels, ("float32", "mixed_float16"), strict=True):
    predicted = train(policy)(grid).numpy().reshape(exact.shape)
    error = np.linalg.norm(predicted - exact) / np.linalg.norm(exact)
    lines.append(f"{policy}: relative L2 error {error:.3%}")
    for row in (0, 25, 50):
        panel.plot(places, predicted[row], linewidth=3, label=f"t = {times[row]:g}")
        panel.plot(places, exact[row], "k--", linewidth=1, label="exact" if row == 50 else None)
    panel.set(title=policy, xlabel="x")
figure.legend(*panel.get_legend_handles_labels(), loc="outside right center", frameon=False)
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "kdv.png", dpi=100)
print("\n".join(lines))
