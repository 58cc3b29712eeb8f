"""Reading a text file whose encoding nobody told us."""

import pathlib
import unicodedata

import chardet


def encoding_of(data: bytes) -> str:
    try:
        if "\0" not in data.decode():
            return "utf-8"
    except UnicodeDecodeError as error:
        # The detector reads only the start of what it is given, and that may be plain ASCII.
        data = data[max(error.start - 4096, 0) // 4 * 4 :]
    encoding = chardet.detect(data)["encoding"]
    if encoding is None:
        raise ValueError("it matches no known encoding")
    print(f"The text is not UTF-8, and is read as {encoding}. --encoding sets another.")
    return encoding


def read_text(path: pathlib.Path, encoding: str | None = None) -> str:
    data = path.read_bytes()
    text = data.decode(encoding or encoding_of(data)).removeprefix("\ufeff")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
