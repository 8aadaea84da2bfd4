"""Progress on a terminal and in a log, and Ctrl-C. The build calibrates on more data than it could ever finish."""

import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest

PYTHON_BUILD = """
import logging, sys, tensorkiln
logging.basicConfig(level=logging.INFO)
tensorkiln.build(sys.argv[1], precision="int8", calibration=sys.argv[2]).save(sys.argv[3])
"""


@pytest.fixture(scope="module")
def endless_data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "sparse.npy"
    np.lib.format.open_memmap(path, "w+", np.uint8, (5_000_000, 1, 28, 28))
    yield path
    path.unlink()


@pytest.mark.parametrize(("front", "terminal"), [("command", True), ("command", False), ("python", True)])
def test_a_long_build_shows_progress_and_stops_at_ctrl_c(kiln, lenet, endless_data, tmp_path, front, terminal):
    model, engine = lenet / "lenet5.onnx", tmp_path / "e.kiln"
    words = [kiln.path, "build", model, "--precision", "int8", "--calibration", endless_data, "-o", engine]
    reader, writer = pty.openpty() if terminal else os.pipe()
    with subprocess.Popen(
        words if front == "command" else [sys.executable, "-c", PYTHON_BUILD, model, endless_data, engine],
        stderr=writer,
        env={**os.environ, "TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(writer)
        shown = b""
        while b"%" not in shown and (more := os.read(reader, 4096)):
            shown += more
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(timeout=20) == -signal.SIGINT
        finally:
            process.kill()
            os.close(reader)
    assert b"calibrat" in shown.lower()
    assert (b"\r[" in shown) == terminal
    assert not list(tmp_path.iterdir())
