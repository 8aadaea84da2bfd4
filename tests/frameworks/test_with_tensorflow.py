"""Against the TensorFlow of $KILN_TENSORFLOW_PYTHON, on models that it exports now.

$KILN_TENSORFLOW_LARGE may name a folder of earlier large exports.
"""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from recorded_exports import error_against_spread, recorded

import tensorkiln

TESTS = Path(__file__).parents[1]
PYTHON = os.environ.get("KILN_TENSORFLOW_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs TensorFlow: run make test-frameworks")


def export(folder, *options):
    subprocess.run([PYTHON, TESTS / "readers/tensorflow/exporter", folder, *options], check=True)
    return folder


@pytest.fixture(scope="module")
def applications(tmp_path_factory):
    return Path(os.environ.get("KILN_TENSORFLOW_LARGE") or export(tmp_path_factory.mktemp("applications"), "--large"))


def test_the_suite_passes_on_fresh_exports(tmp_path):
    suite = [TESTS / f"readers/tensorflow/test_tensorflow_{name}.py" for name in ("exports", "assertions")]
    suite.append(TESTS / "scenarios/test_tensorflow_scenario.py")
    environment = os.environ | {"KILN_TENSORFLOW_EXPORTS": str(export(tmp_path))}
    subprocess.run([sys.executable, "-m", "pytest", "-q", *suite], env=environment, check=True)


@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "EfficientNetB0"])
def test_keras_application(applications, name, device):
    if device == "reference":
        pytest.skip("too large for the reference back end")
    inputs, expected = recorded(applications / name)
    engine = tensorkiln.build(applications / name / "model", device=device, max_batch_size=4, optimization_level=0)
    for key, logits in expected.items():
        assert error_against_spread(engine.run(inputs)[key], logits) < 1e-3
    ops = Counter(layer.op for layer in engine.layers)
    assert not {"Transpose", "Pad"} & set(ops)
    if name == "ResNet50":
        assert ops == {"Conv": 53, "Pool": 1, "Reduce": 1, "MatMul": 1}
