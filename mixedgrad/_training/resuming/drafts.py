"""Replacing a file only once the new one is whole."""

import contextlib
import glob
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

import tensorflow as tf

_SUFFIX = ".draft"


@contextlib.contextmanager
def _of_a_local_file(path: pathlib.Path) -> Iterator[pathlib.Path]:
    target = path.resolve()  # A link stays a link.
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}."
    # In a folder that only its owner can read, where it has the name that Keras goes by.
    folder = pathlib.Path(tempfile.mkdtemp(_SUFFIX, prefix, target.parent))
    try:
        yield (draft := folder / path.name)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError:
        if folder.exists() or not target.exists():
            raise  # Or another worker has finished the same file, and swept this draft away.
    else:
        for left_by_a_kill in target.parent.glob(f"{glob.escape(prefix)}{'?' * 8}{_SUFFIX}"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[pathlib.Path]:
    """Yields a local path to write. What is written there then takes the place of `path`."""
    if "://" not in os.fspath(path):
        with _of_a_local_file(pathlib.Path(path)) as draft:
            yield draft
        return
    with tempfile.TemporaryDirectory() as folder:
        yield (draft := pathlib.Path(folder, pathlib.PurePath(path).name))
        tf.io.gfile.copy(draft, path, overwrite=True)
