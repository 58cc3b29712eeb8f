"""Reads a folder of IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import pathlib
import re
import zlib

import numpy as np

FASHION_MNIST = pathlib.Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.


class DataError(Exception):
    """A file is missing or damaged."""


def _read(folder: pathlib.Path, stem: str, rank: int) -> np.ndarray:
    name = re.compile(rf"{stem}[-.]idx{rank}-ubyte(\.gz)?", re.IGNORECASE)
    paths = sorted(p for p in folder.glob("*") if name.fullmatch(p.name) and p.is_file())
    if not paths:
        raise DataError(
            f"{folder} has no {stem}-idx{rank}-ubyte (or {stem}.idx{rank}-ubyte, gzipped or not). "
            "Pass a folder of IDX files with --data, or install Debian's dataset-fashion-mnist."
        )
    path, data = paths[0], paths[0].read_bytes()
    if data.startswith(b"\x1f\x8b"):  # Browsers unpack a download and keep its .gz, so look inside.
        try:
            data = gzip.decompress(data)
        except (EOFError, OSError, zlib.error) as error:
            raise DataError(
                f"{path} is cut short or damaged ({error}). Download it again."
            ) from None
    header = 4 + 4 * rank
    if len(data) < header or data[:4] != bytes([0, 0, 8, rank]):
        raise DataError(f"{path} is not an IDX file of unsigned bytes with {rank} dimensions.")
    shape = np.frombuffer(data, ">u4", rank, 4).tolist()
    if len(data) - header != math.prod(shape):
        raise DataError(
            f"{path} is cut short or damaged: its header promises {math.prod(shape)} bytes, and "
            f"it holds {len(data) - header}. Download it again."
        )
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)


def load(folder: pathlib.Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The images of "train" or "t10k", scaled to [0, 1], and their labels."""
    images, labels = _read(folder, f"{split}-images", 3), _read(folder, f"{split}-labels", 1)
    if len(images) != len(labels) or not len(images):
        raise DataError(f"{folder} has {len(images)} {split} images and {len(labels)} labels.")
    return images.astype("float32") / 255, labels.astype("int32")
