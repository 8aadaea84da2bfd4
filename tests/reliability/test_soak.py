"""A short form of bench/soak.py."""

import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[2] / "bench" / "soak.py"


def test_memory_is_flat_over_shapes_texts_and_cycles():
    sizes = ["--runs=15000", "--shapes=400", "--texts=3000", "--cycles=100"]
    done = subprocess.run([sys.executable, SOAK, *sizes], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("Flat.")) == (0, 3), done.stdout + done.stderr
