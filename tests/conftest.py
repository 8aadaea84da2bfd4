"""Fixtures for every Python test. `make test` puts the built package on PYTHONPATH."""

import functools
import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorkiln

ROOT = Path(__file__).parents[1]
LENET = ROOT / "examples" / "fashion_mnist"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background jobs ignore SIGINT, so the tests that interrupt an endless loop would never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def corpus():
    """The folder of public models and photos, which is not part of the repository."""
    named = os.environ.get("KILN_CORPUS")
    for folder in [Path(named)] if named else [parent / "shared" / "corpus" for parent in ROOT.parents[:2]]:
        if folder.is_dir():
            return folder
    pytest.skip("no corpus of public models: set KILN_CORPUS")


@pytest.fixture(scope="session")
def lenet():
    """The folder of the demo's model and images."""
    return LENET


@functools.cache
def why_no_gpu():
    try:
        tensorkiln.build(LENET / "lenet5.onnx", device="cuda", optimization_level=0)
    except tensorkiln.Error as error:
        # On a machine that has a GPU, a fault must fail the tests rather than skip them.
        return None if Path("/dev/nvidiactl").exists() else f"no GPU: {error}"
    return None


@pytest.fixture(scope="session")
def cuda():
    if reason := why_no_gpu():
        pytest.skip(reason)
    return "cuda"


@pytest.fixture(scope="session", params=["reference", "cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else request.param


class Command:
    """`kiln("build", model, "-o", path, status=0)` runs the command and checks its exit status."""

    path = os.environ.get("KILN_COMMAND") or str(Path(tensorkiln._native.__file__).parents[2] / "bin" / "kiln")

    def __call__(self, *arguments, status=0, **options):
        command = [self.path, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)
        assert result.returncode == status, f"{command}\n{result.stdout}\n{result.stderr}"
        return result

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture(scope="session")
def kiln():
    return Command()


@pytest.fixture(scope="session")
def images():
    return np.load(LENET / "test_images.npz")["images"].astype(np.float32)


@pytest.fixture(scope="session")
def lenet_logits(images):
    """ONNX Runtime's answers for `images`."""
    return onnxruntime.InferenceSession(LENET / "lenet5.onnx").run(None, {"images": images})[0]


@pytest.fixture(scope="session")
def lenet_engine(tmp_path_factory):
    """The path of an FP32 engine for the CPU that takes any batch."""
    path = tmp_path_factory.mktemp("engines") / "lenet5.kiln"
    tensorkiln.build(LENET / "lenet5.onnx", device="cpu", optimization_level=0).save(path)
    return path


@pytest.fixture
def text_model(tmp_path):
    """`text_model(graph, w=array)` saves a graph written in ONNX's text syntax, with those weights."""
    numbers = itertools.count()

    def save(graph, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "custom": 1]> model {graph}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
        path = tmp_path / f"model{next(numbers)}.onnx"
        onnx.save(model, path)
        return path

    return save
