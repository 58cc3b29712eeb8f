"""Reading a folder of images, with one subfolder for each class."""

import collections
import pathlib

import numpy as np
from PIL import Image, ImageOps

Examples = tuple[list[np.ndarray], list[str]]  # Images, and the name of each one's class.

_TRAINING = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing")


def pixels(image: Image.Image, size: int) -> np.ndarray:
    """Upright, and on gray, where both dark and light marks on a transparent ground show."""
    if image.mode.startswith(("I", "F")):  # `convert` would clip it to black and white.
        raise ValueError("it is gray of more than 8 bits, so save it with 8")
    image = ImageOps.exif_transpose(image).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "gray"), image)
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def _is_hidden(path: pathlib.Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _subfolders(folder: pathlib.Path) -> list[pathlib.Path]:
    found = (path for path in folder.glob("*") if path.is_dir())
    return sorted(path for path in found if not _is_hidden(path.relative_to(folder)))


def _read_class(folder: pathlib.Path, size: int) -> list[np.ndarray]:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    images, others = [], collections.Counter()
    for path in (each for each in files if not _is_hidden(each.relative_to(folder))):
        if Image.registered_extensions().get(path.suffix.lower()) not in Image.OPEN:
            others[path.suffix.lower() or "no extension"] += 1
            continue
        try:
            with Image.open(path) as image:
                images.append(pixels(image, size))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path} can't be read ({error}). Replace or remove it.") from None
    if others:
        print(f"Left out of {folder}, since Pillow has no reader for them: {dict(others)}")
    if not images:
        raise ValueError(f"{folder} holds no image. Fill it with JPEG or PNG files, or remove it.")
    return images


def _read_classes(folder: pathlib.Path, size: int, least: int) -> Examples:
    classes = {path.name: _read_class(path, size) for path in _subfolders(folder)}
    counts = {name: len(images) for name, images in classes.items()}
    if least and (len(counts) < 2 or min(counts.values()) < least):
        raise ValueError(
            f"{folder} needs two or more subfolders of at least {least} images each. "
            f"Found: {counts}."
        )
    images = [image for each in classes.values() for image in each]
    return images, [name for name, count in counts.items() for _ in range(count)]


def read(folder: pathlib.Path, size: int) -> tuple[Examples, Examples | None]:
    """The examples to train on, and those that the folder itself holds out, as in `val/cat`."""
    by_name = {path.name.lower(): path for path in _subfolders(folder)}
    # A class may be called "train" too, but then it has images where a split has classes.
    training = next((by_name[name] for name in _TRAINING if name in by_name), None)
    splits_only = by_name.keys() <= {*_TRAINING, *_HELD_OUT}
    if training is None or not (splits_only or len(_subfolders(training)) > 1):
        return _read_classes(folder, size, least=4), None
    examples = _read_classes(training, size, least=4)
    labelled = (by_name[n] for n in _HELD_OUT if n in by_name and _subfolders(by_name[n]))
    held_out_folder = next(labelled, None)
    if held_out_folder is None:
        return examples, None
    held_out = _read_classes(held_out_folder, size, least=0)
    unknown = sorted(set(held_out[1]) - set(examples[1]))
    if unknown:
        raise ValueError(
            f"Each class in {held_out_folder} must be in {training} too. Received: {unknown}."
        )
    return examples, held_out
