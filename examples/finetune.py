"""Fine-tunes a pretrained ResNet-18 from Hugging Face on a folder of images.

Run it again with the same --out after an interruption, and it goes on from the last epoch.
"""

import argparse
import pathlib
import sys

import image_folders
import keras
import keras_hub
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mixedgrad as mg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--data",
    type=pathlib.Path,
    help="a folder with one subfolder of images for each class, or with train/ and val/ folders "
    "like that (default: scikit-learn's digits)",
)
parser.add_argument(
    "--policy", default="mixed_float16", choices=["mixed_float16", "mixed_bfloat16", "float32"]
)
parser.add_argument("--preset", default="hf://timm/resnet18.a1_in1k")
parser.add_argument("--size", type=int, default=64, help="the side that images are resized to")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out/finetune"))
args = parser.parse_args()

if args.data is None:
    digits = load_digits()
    pictures = (Image.fromarray((image * 15.9).astype("uint8")) for image in digits.images)
    images = [image_folders.pixels(picture, args.size) for picture in pictures]
    names, held_out = list(map(str, digits.target)), None
else:
    try:
        (images, names), held_out = image_folders.read(args.data, args.size)
    except ValueError as error:
        sys.exit(str(error))
classes, y = np.unique(names, return_inverse=True)
x = np.stack(images)
if held_out is None:
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.25, random_state=0, stratify=y)
else:
    x_test, y_test = np.stack(held_out[0]), np.searchsorted(classes, held_out[1])

keras.utils.set_random_seed(args.seed)
keras.config.set_dtype_policy(args.policy)
backbone = keras_hub.models.Backbone.from_preset(args.preset, dtype=args.policy)
for layer in backbone.layers:
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.momentum = 0.8  # So that the statistics of a new data set settle in a short run.
imagenet_mean, imagenet_deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255
model = keras.Sequential(
    [
        keras.Input((args.size, args.size, 3)),
        keras.layers.Normalization(
            mean=imagenet_mean.tolist(), variance=(imagenet_deviation**2).tolist(), dtype="float32"
        ),
        backbone,
        keras.layers.GlobalAveragePooling2D(dtype="float32"),
        keras.layers.Dense(len(classes), dtype="float32"),
    ]
)
rate = keras.optimizers.schedules.CosineDecay(1e-3, args.epochs * -(-len(x) // 32))
model.compile(
    keras.optimizers.AdamW(rate),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)

out = args.out / f"{args.policy}-seed{args.seed}"
mg.attach(model).fit(
    x,
    y,
    batch_size=32,
    epochs=args.epochs,
    callbacks=[keras.callbacks.BackupAndRestore(out / "backup")],
)
model.save(out / "model.keras")
(out / "classes.txt").write_text("\n".join(classes) + "\n", encoding="utf-8")
print(f"Held-out accuracy, {args.policy}: {model.evaluate(x_test, y_test, verbose=0)[1]:.2%}")
print(f"The model and its class names are in {out}")
