"""FLAN-T5 gives only NaN in float16. This repairs it in one line, and then fine-tunes it.

The model learns to put back the capitals and the punctuation of lines from a play.
"""

import argparse
import pathlib
import re

import keras
import t5_weights
import tensorflow as tf

import mixedgrad as mg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20, choices=range(1, 81), metavar="1 to 80")
parser.add_argument("--out", type=pathlib.Path, help="a .keras file to save the tuned model in")
args = parser.parse_args()
if args.out and (args.out.suffix != ".keras" or not args.out.parent.is_dir()):
    parser.error(f"--out must be a .keras file in a folder that exists. Received: {args.out}")

BATCH, LENGTH = 8, 24
text = pathlib.Path(__file__).with_name("as_you_like_it.txt").read_text()
lines = [line.strip() for line in text.splitlines() if len(line.split()) > 4]
prompts = ["Punctuate: " + re.sub(r"[^\w\s]", "", line.lower()) for line in lines]
data = tf.data.Dataset.from_tensor_slices(t5_weights.examples(prompts, lines, LENGTH))
held_out = data.skip(len(lines) - 4 * BATCH).batch(BATCH, drop_remainder=True)
training = data.take(len(lines) - 4 * BATCH).shuffle(1000, 0).batch(BATCH, drop_remainder=True)

keras.utils.set_random_seed(0)
keras.config.set_dtype_policy("mixed_float16")
model = t5_weights.load("google/flan-t5-small")
loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
model.compile(keras.optimizers.Adam(3e-4), loss, weighted_metrics=["accuracy"])
# With no GPU, the backward pass's half kernels are emulated.
mg.attach(model, kernels="half" if tf.config.list_physical_devices("GPU") else "emulated")


def report(when: str) -> None:
    logs = model.evaluate(held_out, verbose=0, return_dict=True)
    print(f"{when}: held-out loss {logs['loss']:.3f}, {logs['accuracy']:.1%} of the tokens right")


report("As loaded")

print(mg.stabilize(model, training.take(1)))

report("Repaired")
history = model.fit(training.repeat(), steps_per_epoch=args.steps, shuffle=False, verbose=0).history
report("Fine-tuned")
print(f"{history['skipped_steps'][-1]:.0f} of {args.steps} steps were skipped")
if args.out:
    model.save(args.out)  # The file holds the repair.
