"""The folders and files that people give to examples/finetune.py."""

import pathlib
import runpy

import numpy as np
import pytest
from PIL import Image

READER = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples/image_folders.py"))
RAMP = np.linspace(0, 1, 16).reshape(4, 4)


def fill(root, *folders, count=4):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for index in range(count):
            Image.new("L", (4, 4), index).save(root / folder / f"{index}.png")


def names(root):
    return [part and sorted(set(part[1])) for part in READER["read"](root, 4)]


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("cat dog/old .cache", [["cat", "dog"], None]),
        ("train/cat train/dog val/cat", [["cat", "dog"], ["cat"]]),
        ("Training/cat Training/dog Test/cat Test/dog labels", [["cat", "dog"]] * 2),
        ("train/cat train/dog test", [["cat", "dog"], None]),
        ("train truck", [["train", "truck"], None]),
    ],
)
def test_classes_are_found_with_or_without_splits(tmp_path, folders, expected):
    fill(tmp_path, *folders.split())
    assert names(tmp_path) == expected


@pytest.mark.parametrize(
    ("folders", "file", "message"),
    [
        ("cat dog", "owl/0.HEIC", "no reader for HEIC"),
        ("cat dog", "dog/9.heic", "no reader for HEIC"),
        ("cat dog", "owl/0.mp4", "owl, whose files are {'.mp4': 1}"),
        ("cat dog", "dog/9.png", r"9\.png can't be read"),
        ("train/cat val/cat", "notes.txt", "train needs two or more subfolders"),
        ("train val", "notes.txt", "train needs two or more subfolders"),
        ("train/cat train/dog val/owl", "notes.txt", r"Received: \['owl'\]"),
    ],
)
def test_what_would_lose_a_class_or_invent_one_is_refused(tmp_path, folders, file, message):
    fill(tmp_path, *folders.split())
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_bytes(b"not a picture")
    with pytest.raises(ValueError, match=message):
        names(tmp_path)


def ink(shade):
    return np.dstack([np.full((4, 4, 3), shade), RAMP * 255]).round().astype("uint8")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param(ink(0), 1 - RAMP, id="black on transparent"),
        pytest.param(ink(0)[..., 2:], 1 - RAMP, id="gray on transparent"),
        pytest.param(ink(255), RAMP, id="white on transparent"),
        pytest.param(RAMP.astype("float32"), RAMP, id="floats to 1"),
        pytest.param(RAMP.astype("float32") * 255, RAMP, id="floats to 255"),
        pytest.param((RAMP * 65535).astype("uint16"), RAMP, id="16 bits"),
    ],
)
def test_a_picture_keeps_its_contrast(tmp_path, values, expected):
    Image.fromarray(values).save(tmp_path / "picture.tiff")
    with Image.open(tmp_path / "picture.tiff") as image:
        np.testing.assert_allclose(READER["pixels"](image, 4)[..., 0], expected * 255, atol=1)


@pytest.mark.parametrize("value", [-1, 300, np.nan])
def test_floats_of_an_unknown_range_are_refused(value):
    with pytest.raises(ValueError, match="must be from 0 to 1 or from 0 to 255"):
        READER["pixels"](Image.fromarray(np.full((4, 4), value, "float32")), 4)
