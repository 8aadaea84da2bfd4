"""The native module takes text as UTF-8, while the bytes of a file's name depend on Python's locale."""

import os
from pathlib import Path

from . import _native

PathLike = str | os.PathLike[str]


def native_path(path: PathLike) -> str:
    try:
        return os.fsencode(path).decode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return os.fsdecode(path)


def python_path(path: str) -> Path:
    return Path(os.fsdecode(path.encode("utf-8", "surrogateescape")))


def plugin_path(host: str) -> Path:
    """The library that `host` loads, which lies beside Tensorkiln's own."""
    return python_path(_native.library_path).resolve().with_name(f"libkiln_{host}.so")
