"""Libraries that make ONNX Runtime sessions of their own give their usual results after `patch()`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.integration

PROGRAM = """
import pickle, sys, onnxruntime, libraries
load = libraries.LIBRARIES[sys.argv[1]]
usual = load()()
import tensorkiln.onnxruntime; tensorkiln.onnxruntime.patch()
onnxruntime.set_default_logger_severity(1)
with open(sys.argv[2], "wb") as file:
    pickle.dump((usual, load()()), file)
"""


@pytest.fixture
def both_results(request, tmp_path):
    """In a process of its own, since a patch lasts."""

    def run(library):
        pytest.importorskip(library)
        command = [sys.executable, "-c", PROGRAM, library, tmp_path / "results"]
        done = subprocess.run(
            command, cwd=request.config.rootpath / "bench", capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr[-3000:]
        assert "building an engine" in done.stderr and "Falling back" not in done.stdout
        return pickle.loads((tmp_path / "results").read_bytes())

    return run


def test_rapidocr_reads_the_same_text(both_results):
    usual, patched = both_results("rapidocr")
    assert patched == usual and usual[1] == "Twelve crates of green apples"


def test_ultralytics_finds_the_same_boxes(both_results):
    usual, patched = both_results("ultralytics")
    assert usual.shape == (20, 6)
    np.testing.assert_allclose(patched[:, :4], usual[:, :4], atol=0.5)  # pixels
    np.testing.assert_allclose(patched[:, 4:], usual[:, 4:], rtol=1e-3)


def test_piper_speaks_the_same_sound(both_results):
    usual, patched = both_results("piper")
    assert len(usual) > 22050
    np.testing.assert_allclose(patched, usual, atol=2e-3)


def test_fastembed_gives_the_same_vectors(both_results):
    usual, patched = both_results("fastembed")
    np.testing.assert_allclose(patched, usual, atol=1e-5)
