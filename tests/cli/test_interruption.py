"""Progress on a terminal and in a log, and Ctrl-C."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import time

import numpy as np
import pytest

PYTHON_BUILD = """
import logging, sys, tensorkiln
logging.basicConfig(level=logging.INFO)
tensorkiln.build(sys.argv[1], precision="int8", calibration=sys.argv[2]).save(sys.argv[3])
"""


@pytest.fixture(scope="module")
def endless_data(tmp_path_factory):
    """More than a build could ever finish."""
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
        while not re.search(rb"%.*(\n|\x1b\[K)", shown) and (more := os.read(reader, 4096)):
            shown += more
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(timeout=20) == -signal.SIGINT
        finally:
            process.kill()
            os.close(reader)
    bar, line = rb"\r\[[# ]{24}\] +\d+% Reading calibration data\x1b\[K", rb"Reading calibration data \(\d+%\)\n"
    assert re.search(bar if terminal else line, shown), shown
    assert not list(tmp_path.iterdir())


def test_the_bar_fits_the_terminal_and_is_gone_before_the_result(kiln, lenet, tmp_path):
    """The build stands still for over a second, after which it draws."""
    data, columns = tmp_path / "sparse.npy", 40
    np.lib.format.open_memmap(data, "w+", np.uint8, (2000, 1, 28, 28))[::2] = 255
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, columns))
    words = [kiln.path, "build", lenet / "lenet5.onnx", "--device=cpu", "--precision=int8", "--calibrator=minmax"]
    words += ["--calibration", data, "--dump-ir", tmp_path / "passes", "-o", tmp_path / "e.kiln"]
    with subprocess.Popen(words, stdout=writer, stderr=writer, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(writer)
        while not (tmp_path / "passes").exists() and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(signal.SIGSTOP)
        time.sleep(1.1)
        process.send_signal(signal.SIGCONT)
        shown = b""
        with open(reader, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # How a terminal ends.
            while more := terminal.read(4096):
                shown += more
    bars = re.findall(rb"\r(\[[# ]{24}\].*?)\x1b\[K", shown)
    assert bars and max(map(len, bars)) < columns
    assert re.search(rb"\r\x1b\[KBuilt [^\r]*\r\n$", shown), shown
