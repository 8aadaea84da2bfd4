"""Against MXNet, Paddle 3 and Paddle 2 themselves, on models that they export now.

$KILN_<KIND>_PYTHON names each one's interpreter. $KILN_<KIND>_LARGE may name a folder of earlier large exports.
"""

import functools
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from recorded_exports import error_against_spread, recorded
from scenarios import test_mxnet_scenario, test_paddle_scenario

import tensorkiln

TESTS = Path(__file__).parents[1]
LARGE = {
    "mxnet": ["resnet50_v2", "resnet50_v1", "mobilenetv2_0.5", "squeezenet1.1", "densenet121"],
    "paddle": ["resnet50", "resnet50_again", "resnet18_ptq", "mobilenet_v3_small", "shufflenet_v2_x0_5"],
}
KINDS = ["mxnet", "paddle", "paddle2"]
pytestmark = pytest.mark.skipif(
    not all(f"KILN_{kind.upper()}_PYTHON" in os.environ for kind in KINDS),
    reason="needs MXNet and Paddle: run make test-frameworks",
)


def export(kind, folder, *options):
    exporter = TESTS / "readers" / kind.removesuffix("2") / "exporter"
    subprocess.run([os.environ[f"KILN_{kind.upper()}_PYTHON"], exporter, folder, *options], check=True)
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory, corpus):
    @functools.cache
    def folder_of(kind):
        if earlier := os.environ.get(f"KILN_{kind.upper()}_LARGE"):
            return Path(earlier)
        return export(kind, tmp_path_factory.mktemp(kind), "--corpus", corpus, "--large", *LARGE[kind])

    return folder_of


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """These models are too large for the reference back end."""
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


def build(folder, device):
    shapes = [tensorkiln.Input(name, shape=value.shape) for name, value in recorded(folder)[0].items()]
    return tensorkiln.build(folder, device=device, inputs=shapes, optimization_level=0)


def test_the_suite_passes_on_fresh_exports(tmp_path, corpus):
    # Paddle 2 cannot run the corpus's PIR program.
    options = {"mxnet": ["--corpus", corpus], "paddle": ["--corpus", corpus], "paddle2": []}
    fresh = {f"KILN_{kind.upper()}_EXPORTS": str(export(kind, tmp_path / kind, *options[kind])) for kind in KINDS}
    suite = [
        TESTS / "readers/mxnet",
        TESTS / "readers/paddle",
        test_mxnet_scenario.__file__,
        test_paddle_scenario.__file__,
    ]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *suite], env=os.environ | fresh, check=True)


@pytest.mark.parametrize("limits", test_mxnet_scenario.LIMITS, ids=lambda limits: limits[0])
def test_mxnet_resnet50_v2(large, device, limits):
    test_mxnet_scenario.test_resnet_v2(large("mxnet") / "resnet50_v2", device, *limits)


@pytest.mark.parametrize("settings", test_paddle_scenario.SETTINGS)
def test_paddle_resnet50(large, settings, device):
    test_paddle_scenario.test_resnet(large("paddle") / "resnet50", settings, device)


def test_paddle_resnet50_refitted_from_another_parameter_file(large, device, tmp_path):
    engine, other = build(large("paddle") / "resnet50", device), large("paddle") / "resnet50_again"
    inputs, expected = recorded(other)
    ((name, logits),) = expected.items()
    assert error_against_spread(engine.run(inputs)[name], logits) > 1
    engine.refit(shutil.copy(other / "model.pdiparams", tmp_path))
    engine.save(tmp_path / "engine")
    assert error_against_spread(tensorkiln.load(tmp_path / "engine").run(inputs)[name], logits) < 1e-3


def test_paddle_resnet18_in_int8(large, device):
    test_paddle_scenario.test_post_training_quantisation_runs_in_int8(large("paddle") / "resnet18_ptq", device)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("mxnet", name) for name in LARGE["mxnet"][1:]] + [("paddle", name) for name in LARGE["paddle"][3:]],
)
def test_model_zoo(large, kind, name, device):
    inputs, expected = recorded(large(kind) / name)
    results = build(large(kind) / name, device).run(inputs)
    for key, value in expected.items():
        assert error_against_spread(results[key], value) < 1e-3


@pytest.mark.parametrize(("kind", "name"), [("mxnet", "resnet50_v1"), ("paddle", "resnet50")])
def test_resnet50_ends_as_the_layers_that_onnx_gives(large, kind, name, device):
    ops = Counter(layer.op for layer in build(large(kind) / name, device).layers)
    assert ops == {"Conv": 53, "Pool": 1, "Reduce": 1, "MatMul": 1}


@pytest.mark.parametrize(("kind", "count"), [("mxnet", 6), ("paddle", 5)])
def test_the_corpus_graphs_match_with_random_weights(large, kind, count, device):
    folders = sorted((large(kind) / "completed").iterdir())
    assert len(folders) == count
    for folder in folders:
        inputs, expected = recorded(folder)
        results = build(folder, device).run(inputs)
        for key, value in expected.items():
            assert results[key].shape == value.shape
            # Deep stacks of random weights leave little of the input, so float32's own rounding has a share too.
            limit = 1e-3 * np.linalg.norm(value - value.mean(0)) + 1e-5 * np.linalg.norm(value)
            assert np.linalg.norm(results[key] - value) < limit, folder.name
