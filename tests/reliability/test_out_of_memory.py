"""Under a cap on memory, a run that needs more is an error that says how much."""

import resource
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_models import parse

# The square of 2^15 floats takes 4 GiB.
ROWS, NEEDED = 2**15, "out of host memory: 4.0 GiB more is needed"
OUTER_PRODUCT = "t = Transpose(x)  p = MatMul(x, t)"
GRAPHS = {
    "result": f"g (float[n, 1] x) => (float[n, n] p) {{ {OUTER_PRODUCT} }}",
    "activation": f"g (float[n, 1] x) => (float y) {{ {OUTER_PRODUCT}  y = ReduceMax<keepdims = 0>(p) }}",
}
SCRIPT = f"""
import resource, sys, numpy, tensorkiln
engine = tensorkiln.build(sys.argv[1], device=sys.argv[2], threads=1)
with open("/proc/self/statm") as statm:
    cap = int(statm.read().split()[0]) * resource.getpagesize() + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for rows in 2, {ROWS}, 2:
    try:
        print(*(y.max() for y in engine.run([numpy.full((rows, 1), 3.0)]).values()))
    except tensorkiln.Error as error:
        print(error)
"""


@pytest.fixture(params=GRAPHS)
def model(request, tmp_path):
    onnx.save(parse(GRAPHS[request.param]), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_in_python_where_the_engine_goes_on_working(model):
    done = subprocess.run([sys.executable, "-c", SCRIPT, model, "cpu"], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["9.0", NEEDED, "9.0"]


def test_in_the_command(kiln, model, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((ROWS, 1), np.float32))
    capped = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))}
    assert (
        NEEDED in kiln("run", model, "--device=cpu", "--threads=1", "-i", tmp_path / "x.npy", status=1, **capped).stderr
    )
