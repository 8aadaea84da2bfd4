"""The native module takes text as UTF-8, while the bytes of a file's name depend on Python's locale."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def native_path(path: PathLike) -> str:
    try:
        return os.fsencode(path).decode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return os.fsdecode(path)


def python_path(path: str) -> Path:
    return Path(os.fsdecode(path.encode("utf-8", "surrogateescape")))
