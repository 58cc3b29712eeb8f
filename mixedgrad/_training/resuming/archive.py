"""JSON with arrays in it, as one file: NumPy's `.npz`, with a description as one member.

The description has `format` and `format_version`, a list of each array's dtype, and the `contents`,
in which `{"array": i}` stands for the member named i.
"""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import h5py
import numpy as np
import tensorflow as tf

_FORMAT, _VERSION = "mixedgrad state", 2
_DAMAGE = (zipfile.BadZipFile, EOFError, LookupError, OSError, RuntimeError, ValueError)


def without_arrays(contents: Any) -> tuple[Any, list[Any]]:
    """What JSON can hold, with a number in place of each other value. And those values."""
    arrays: list[Any] = []

    def numbered(array: Any) -> dict[str, int]:
        arrays.append(array)
        return {"array": len(arrays) - 1}

    return json.loads(json.dumps(contents, default=numbered)), arrays


def with_arrays(plain: Any, array_at: Callable[[int], Any]) -> Any:
    return json.loads(
        json.dumps(plain),
        object_hook=lambda x: array_at(x["array"]) if x.keys() == {"array"} else x,
    )


def write(file: IO[bytes], contents: Any) -> None:
    """`contents` is what JSON can hold, and arrays."""
    plain, arrays = without_arrays(contents)
    members: dict[str, Any] = {str(i): np.asarray(each) for i, each in enumerate(arrays)}
    # NumPy saves a bfloat16 as two untyped bytes.
    dtypes = [each.dtype.name for each in members.values()]
    head = {"format": _FORMAT, "format_version": _VERSION, "dtypes": dtypes, "contents": plain}
    np.savez(file, description=json.dumps(head).encode(), **members)


def as_bytes(contents: Any) -> bytes:
    write(packed := io.BytesIO(), contents)
    return packed.getvalue()


def _not_ours(name: Any, problem: str) -> ValueError:
    return ValueError(
        f"load_state needs a whole file that save_state wrote. Received: {name}, which {problem}. "
        "Nothing was loaded. For Keras's own files, use load_weights or keras.saving.load_model."
    )


def _member(members: zipfile.ZipFile, name: str) -> np.ndarray:
    """NumPy reads only as much as a header says, and so may never reach the checksum."""
    return np.load(io.BytesIO(members.read(f"{name}.npy")))


def _typed(array: np.ndarray, dtype: str) -> np.ndarray:
    return array.view(tf.as_dtype(dtype).as_numpy_dtype) if array.dtype.kind == "V" else array


def read(file: IO[bytes], name: Any) -> Any:
    """The contents, all of whose checksums have passed."""
    try:
        with zipfile.ZipFile(file) as members:
            is_described = "description.npy" in members.namelist()
            head = json.loads(_member(members, "description").item()) if is_described else {}
            is_ours = isinstance(head, dict) and head.get("format") == _FORMAT
            if is_ours and head["format_version"] <= _VERSION:
                dtypes = head["dtypes"]
                return with_arrays(
                    head["contents"], lambda i: _typed(_member(members, str(i)), dtypes[i])
                )
    except (*_DAMAGE, struct.error, zlib.error) as error:
        raise _not_ours(name, f"is cut off, damaged or of another kind ({error})") from error
    if not is_ours:
        raise _not_ours(name, "is an archive of another kind")
    raise ValueError(
        f"This mixedgrad reads state up to format {_VERSION}. Received: {name}, of format "
        f"{head['format_version']}. Upgrade mixedgrad."
    )


def add_to(file: h5py.Group, name: str, contents: Any) -> None:
    """As one dataset beside Keras's own groups, which Keras passes over."""
    file[name] = np.frombuffer(as_bytes(contents), np.uint8)


def within(file: h5py.Group, name: str) -> Any:
    return read(io.BytesIO(file[name][()]), f"the entry {name}") if name in file else None
