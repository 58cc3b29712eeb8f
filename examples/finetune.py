"""Fine-tunes a pretrained ResNet-18 from Hugging Face on a folder of images.

Run it again with the same --out after an interruption, and it goes on from the last epoch.
"""

import argparse
import pathlib
import sys

import keras
import keras_hub
import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mixedgrad as mg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--data",
    type=pathlib.Path,
    help="a folder with one subfolder of images for each class (default: scikit-learn's digits)",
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


def pixels(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # 16-bit gray, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image) // 257).astype("uint8"))
    upright = ImageOps.exif_transpose(image).convert("RGB")
    return np.asarray(upright.resize((args.size, args.size), Image.Resampling.BILINEAR))


def read_folder(folder: pathlib.Path) -> tuple[list[np.ndarray], list[str]]:
    images, names = [], []
    for path in sorted(folder.glob("*/**/*")):
        parts = path.relative_to(folder).parts
        hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
        if hidden or not path.is_file() or path.suffix.lower() not in Image.registered_extensions():
            continue
        try:
            with Image.open(path) as image:
                images.append(pixels(image))
        except OSError as error:
            sys.exit(f"{path} can't be read as an image ({error}). Replace or remove it.")
        names.append(parts[0])
    counts = {name: names.count(name) for name in dict.fromkeys(names)}
    if len(counts) < 2 or min(counts.values()) < 4:
        sys.exit(
            f"{folder} needs two or more subfolders of at least 4 images each. Found: {counts}."
        )
    return images, names


if args.data is None:
    digits = load_digits()
    images = [pixels(Image.fromarray((image * 15.9).astype("uint8"))) for image in digits.images]
    names = list(map(str, digits.target))
else:
    images, names = read_folder(args.data)
classes, labels = np.unique(names, return_inverse=True)
x, x_test, y, y_test = train_test_split(
    np.stack(images), labels, test_size=0.25, random_state=0, stratify=labels
)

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
