"""The folders and files that people give to examples/finetune.py."""

import pathlib
import runpy

import numpy as np
import pytest
from PIL import ExifTags, Image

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
        ("cat dog", "owl/0.HEIC", "owl holds no image"),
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


def test_files_that_are_left_out_are_counted(tmp_path, capsys):
    fill(tmp_path, "cat", "dog")
    for name in ("8.heic", "9.HEIC", "labels.txt"):
        (tmp_path / "dog" / name).write_bytes(b"not a picture")
    assert names(tmp_path) == [["cat", "dog"], None]
    assert "no reader for them: {'.heic': 2, '.txt': 1}" in capsys.readouterr().out


def ink(shade):
    return np.dstack([np.full((4, 4, 3), shade), RAMP * 255]).round().astype("uint8")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param(ink(0), 128 * (1 - RAMP), id="black on transparent"),
        pytest.param(ink(0)[..., 2:], 128 * (1 - RAMP), id="gray on transparent"),
        pytest.param(ink(255), 128 + 127 * RAMP, id="white on transparent"),
        pytest.param((RAMP * 255).astype("uint8"), RAMP * 255, id="opaque"),
    ],
)
def test_a_picture_keeps_its_marks(tmp_path, values, expected):
    Image.fromarray(values).save(tmp_path / "picture.png")
    with Image.open(tmp_path / "picture.png") as image:
        np.testing.assert_allclose(READER["pixels"](image, 4)[..., 0], expected, atol=1)


def test_a_photo_that_was_taken_sideways_is_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray((RAMP * 255).astype("uint8")).save(tmp_path / "photo.png", exif=exif)
    with Image.open(tmp_path / "photo.png") as image:
        found = READER["pixels"](image, 4)[..., 0]
    np.testing.assert_allclose(found, np.rot90(RAMP, -1) * 255, atol=1)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_gray_of_more_than_8_bits_is_refused(tmp_path, dtype):
    fill(tmp_path, "cat", "dog")
    Image.fromarray((RAMP * 1000).astype(dtype)).save(tmp_path / "dog/scan.tiff")
    with pytest.raises(ValueError, match=r"scan\.tiff can't be read .*more than 8 bits"):
        names(tmp_path)
