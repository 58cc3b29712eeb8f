"""The file that `save_state` writes: NumPy's `.npz`, with a description in JSON as one member.

Format 1's description has `format` and `format_version`, a list of each array's dtype, and the
`contents`, in which `{"array": i}` stands for the member named i.
"""

import contextlib
import json
import os
import pathlib
import uuid
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import tensorflow as tf

_FORMAT, _VERSION = "mixedgrad state", 1


def write(file: IO[bytes], contents: Any) -> None:
    """`contents` is what JSON can hold, and arrays."""
    arrays: list[np.ndarray] = []

    def numbered(array: Any) -> dict[str, int]:
        arrays.append(np.asarray(array))
        return {"array": len(arrays) - 1}

    plain = json.loads(json.dumps(contents, default=numbered))
    dtypes = [each.dtype.name for each in arrays]  # NumPy saves a bfloat16 as two untyped bytes.
    head = {"format": _FORMAT, "format_version": _VERSION, "dtypes": dtypes, "contents": plain}
    members: dict[str, Any] = {str(index): each for index, each in enumerate(arrays)}
    np.savez(file, description=json.dumps(head).encode(), **members)


def _not_ours(name: Any, problem: str) -> ValueError:
    return ValueError(
        f"load_state needs a whole file that save_state wrote. Received: {name}, which {problem}. "
        "Nothing was loaded. For Keras's own files, use load_weights or keras.saving.load_model."
    )


def read(file: IO[bytes], name: Any) -> Any:
    """The contents, all of whose checksums have passed."""
    try:
        with np.lib.npyio.NpzFile(file) as members:
            head = json.loads(members["description"].item()) if "description" in members else {}
            is_ours = isinstance(head, dict) and head.get("format") == _FORMAT
            if is_ours and head["format_version"] <= _VERSION:
                arrays = [
                    members[str(index)].view(tf.as_dtype(dtype).as_numpy_dtype)
                    for index, dtype in enumerate(head["dtypes"])
                ]
                return json.loads(
                    json.dumps(head["contents"]),
                    object_hook=lambda x: arrays[x["array"]] if x.keys() == {"array"} else x,
                )
    except (zipfile.BadZipFile, EOFError, LookupError, OSError, RuntimeError, ValueError) as error:
        raise _not_ours(name, f"is cut off, damaged or of another kind ({error})") from error
    if not is_ours:
        raise _not_ours(name, "is an archive of another kind")
    raise ValueError(
        f"This mixedgrad reads state up to format {_VERSION}. Received: {name}, of format "
        f"{head['format_version']}. Upgrade mixedgrad."
    )


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a draft's path. Only a whole draft takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
