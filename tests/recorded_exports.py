"""Models that a framework exported, with its answers: the committed ones, or fresh ones in $KILN_<KIND>_EXPORTS."""

import atexit
import functools
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np

ARCHIVES = {
    "mxnet": "mxnet/exports.zip",
    "paddle": "paddle/exports.zip",
    "paddle2": "paddle/legacy_exports.zip",
    "tensorflow": "tensorflow/exports.zip",
}


@functools.cache
def exports(kind):
    if fresh := os.environ.get(f"KILN_{kind.upper()}_EXPORTS"):
        return Path(fresh)
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    with zipfile.ZipFile(Path(__file__).parent / "readers" / ARCHIVES[kind]) as archive:
        archive.extractall(folder)
    return folder


def names_in(kind, group):
    return sorted(f"{group}/{path.name}" for path in (exports(kind) / group).iterdir())


def recorded(folder, name="recorded"):
    """The inputs, and the framework's outputs for them."""
    with np.load(folder / f"{name}.npz") as arrays:
        sides = ("in ", "out ")
        return tuple({key[len(side) :]: arrays[key] for key in arrays if key.startswith(side)} for side in sides)


def assert_matches(results, expected, tolerance=1e-5):
    assert sorted(results) == sorted(expected)
    for name, value in expected.items():
        assert (results[name].dtype, results[name].shape) == (value.dtype, value.shape), name
        if value.dtype.kind == "f":
            np.testing.assert_allclose(results[name], value, rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(results[name], value, err_msg=name)


def error_against_spread(result, expected):
    """Relative to how much the answers differ within the batch, so that a constant answer cannot pass."""
    return np.linalg.norm(result - expected) / np.linalg.norm(expected - expected.mean(0))
