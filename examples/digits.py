"""Trains a mixed_float16 digit classifier with a Jacobian penalty, beside one without."""

import argparse

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mixedgrad as mg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=40)
args = parser.parse_args()

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(
    (images / 16).astype("float32"), labels, test_size=0.25, random_state=0, stratify=labels
)

keras.config.set_dtype_policy("mixed_float16")
print(f"{'':18}held-out accuracy   Jacobian norm")
for name, strength in (("without penalty", None), ("with penalty", 0.01)):
    keras.utils.set_random_seed(0)
    network = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )
    model = network
    if strength is not None:
        model = keras.Sequential([keras.Input((64,)), mg.layers.JacobianPenalty(network, strength)])
    model.compile(
        keras.optimizers.Adam(2e-3),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    mg.attach(model).fit(x, y, epochs=args.epochs, verbose=0)

    _, accuracy = model.evaluate(x_test, y_test, verbose=0)
    norm = np.mean(np.sqrt(mg.penalties.squared_jacobian_norm(network, x_test)))
    print(f"{name:18}{accuracy:17.1%}{norm:16.2f}")

print("\nThe gradient of a bfloat16 bias that is added to 1,000 rows is 1000.")
print("Without XLA, on this machine's default device:")
bias = tf.Variable(tf.zeros(4, "bfloat16"))
for name, tape in (("stock tape", tf.GradientTape()), ("mixedgrad", mg.GradientTape())):
    with tape:
        rows = tf.nn.bias_add(tf.zeros([1000, 4], "bfloat16"), bias)
    print(f"{name:18}{float(tape.gradient(rows, bias)[0]):g}")
