"""The environment of a process that finds the driver and the NVRTC of backends/cuda/stand_in/."""

import os
import shutil
from pathlib import Path

import pytest

import tensorkiln

STAND_IN = Path(tensorkiln._native.__file__).parents[2] / "stand_in"
needs_stand_in = pytest.mark.skipif(not STAND_IN.is_dir(), reason="the stand-in driver is only in a build tree")


def make_toolkit(parent, name):
    """Makes a toolkit's folder, whose name gives its NVRTC's version and targets, and returns the library."""
    (parent / name / "lib64").mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(STAND_IN / "libnvrtc.so", parent / name / "lib64" / f"libnvrtc.so.{name[:2]}"))


def machine(**variables):
    loader_path = os.pathsep.join(filter(None, [str(STAND_IN), os.environ.get("LD_LIBRARY_PATH")]))
    return os.environ | {"LD_LIBRARY_PATH": loader_path} | {name: str(value) for name, value in variables.items()}
