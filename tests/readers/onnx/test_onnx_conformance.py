"""ONNX's own node tests. Each must give the published answer, or be refused and listed in refusals.txt."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tensorkiln
from tensorkiln import onnx_backend

LINES = Path(__file__).with_name("refusals.txt").read_text().splitlines()
REFUSALS = {line for line in LINES if line and not line.startswith("#")}
FEWEST_PASSES = 2041
# These are not counted as passes. Their vectors hold rounding errors of their own, which exceed their tolerance, so
# they are held to an absolute error: the inverse transforms list 2e-7 for a true 0, and the attention is in float16.
ROUNDED = {
    "test_dft_inverse": 3e-7,
    "test_dft_inverse_opset19": 3e-7,
    "test_attention_4d_causal_fp16_expanded": 5e-4,
}
# Nor are these, whose vectors are one draw from NumPy's generator. They are held to its type and shape.
RANDOM = {f"test_bernoulli{case}{form}" for case in ("", "_double", "_seed") for form in ("", "_expanded")}


def arrays(values):
    return [onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def run_case(case, device):
    prepared = onnx_backend.prepare(case.model, device, optimization_level=0)
    for inputs, outputs in case.data_sets:
        expected = [np.asarray(value) for value in arrays(outputs)]
        atol = 1 if case.name in RANDOM else ROUNDED.get(case.name, case.atol)
        Runner.assert_similar_outputs(expected, prepared.run(arrays(inputs)), case.rtol, atol)


def check_all(cases, device):
    problems, passes = [], 0
    for case in cases:
        try:
            run_case(case, device)
        except tensorkiln.InvalidError as error:
            if case.name not in REFUSALS:
                problems.append(f"{case.name} is refused: {error}")
        except (AssertionError, tensorkiln.Error) as error:
            problems.append(f"{case.name} is wrong: {error}")
        else:
            passes += case.name not in {*ROUNDED, *RANDOM}
            if case.name in REFUSALS:
                problems.append(f"{case.name} passes now: take it off the list")
    assert not problems, "\n".join([f"On the {device} device:", *problems])
    assert passes >= FEWEST_PASSES


@pytest.mark.skipif(not onnx.__version__.startswith("1.24."), reason="the vectors differ between releases of onnx")
def test_every_node_test_passes_or_is_a_listed_refusal():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")  # This takes longer than running them, so one test serves both devices.
    check_all(cases, "reference")
    check_all(cases, "cpu")


def test_run_node_pins_each_new_value_of_the_axes():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    node = onnx.helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    for axis in (0, 1):
        np.testing.assert_array_equal(onnx_backend.run_node(node, [x, np.array([axis])])["y"], x.sum(axis))


def test_devices():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("TPU")
