"""Runs the CUDA host code without a GPU, in processes that find the driver and the NVRTC of stand_in/."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from onnx_models import parse
from stand_in_gpu import machine, make_toolkit, needs_stand_in

pytestmark = needs_stand_in


@pytest.fixture
def toolkit(tmp_path):
    return lambda name: make_toolkit(tmp_path, name)


def test_streams_graphs_devices_and_sizes(toolkit):
    tests = Path(__file__).with_name("stand_in") / "host_code.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    done = subprocess.run(command, env=machine(KILN_NVRTC=toolkit("13.0-90")), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_code_from_a_newer_nvrtc_than_the_driver_is_compiled_again(kiln, lenet, toolkit, tmp_path):
    newer, older = (
        machine(STAND_IN_DRIVER=version, KILN_NVRTC=toolkit(name), XDG_CACHE_HOME=tmp_path)
        for version, name in ((13000, "13.0-90"), (12080, "12.8-90"))
    )
    for built_on, loaded_on, is_replanned in ((newer, older, True), (older, newer, False), (newer, newer, False)):
        kiln("build", lenet / "lenet5.onnx", "--optimization-level=0", "-o", tmp_path / "engine", env=built_on)
        assert ("compiled by NVRTC 13" in kiln("inspect", tmp_path / "engine", env=loaded_on).stderr) == is_replanned


def test_a_build_fails_if_its_kernels_give_wrong_answers(kiln, lenet, toolkit, tmp_path):
    """The stand-in runs no kernel, so every result is left as it was."""
    gpu = machine(KILN_NVRTC=toolkit("13.0-90"), XDG_CACHE_HOME=tmp_path)
    done = kiln("build", lenet / "lenet5.onnx", "--device=cuda", "-o", tmp_path / "engine", env=gpu, status=1)
    assert "GPU kernels gave wrong answers on test data" in done.stderr and not (tmp_path / "engine").exists()
    assert not list(tmp_path.rglob("*.choice"))


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_a_t4_takes_large_tiles_and_heads_within_its_shared_memory(kiln, toolkit, tmp_path, precision):
    text = """g (float[4096, 512] a, float[512, 4096] b, float[1, 2, 300, 256] q) => (float[] c, float[] d) {
        c = MatMul(a, b)
        d = Attention(q, q, q)
    }"""
    onnx.save(parse(text, opset=23), tmp_path / "model.onnx")
    t4 = machine(STAND_IN_CAPABILITY=75, STAND_IN_SHARED_KIB=64, KILN_NVRTC=toolkit("13.0-75"), XDG_CACHE_HOME=tmp_path)
    settings = ["--device=cuda", "--fallback=none", "--optimization-level=0", f"--precision={precision}"]
    kiln("bench", tmp_path / "model.onnx", *settings, "--warmup=0", "--duration=0", "--iterations=2", env=t4)


def test_an_older_gpu_is_imitated_only_by_a_newer_one(kiln, lenet, toolkit, tmp_path):
    def gpu(capability, **variables):
        nvrtc = toolkit("13.0-75-90")
        return machine(STAND_IN_CAPABILITY=capability, KILN_NVRTC=nvrtc, XDG_CACHE_HOME=tmp_path, **variables)

    build = ["build", lenet / "lenet5.onnx", "--device=cuda", "--optimization-level=0", "-o", tmp_path / "engine"]
    kiln(*build, env=gpu(90, KILN_CUDA_KERNELS="sm_75"))
    assert "as sm_75" in kiln("inspect", tmp_path / "engine", env=gpu(90, KILN_CUDA_KERNELS="portable")).stderr
    assert "lacks" in kiln(*build, env=gpu(75, KILN_CUDA_KERNELS="sm_86"), status=1).stderr
    assert "sm_75 (Turing) or later" in kiln(*build, env=gpu(70), status=1).stderr


def nvrtc_finding(kiln, environment):
    return next(row for row in kiln.json("doctor", env=environment)["findings"] if row["topic"] == "nvrtc")


def test_nvrtc_is_chosen_by_what_it_can_compile(kiln, toolkit):
    """No real NVRTC knows sm_999, so those of this machine are passed over too."""
    homes = {"CUDA_HOME": toolkit("12.4-90").parents[1], "CUDA_PATH": toolkit("12.9-90-999").parents[1]}
    assert nvrtc_finding(kiln, machine(STAND_IN_CAPABILITY=999, **homes))["detail"] == "12.9"


@pytest.mark.parametrize(
    ("name", "problem"), [("12.4-80-90", "cannot compile for sm_120"), ("13.0-120", "too new for the driver")]
)
def test_the_doctor_says_when_no_nvrtc_will_do(kiln, lenet, toolkit, tmp_path, name, problem):
    environment = machine(STAND_IN_CAPABILITY=120, STAND_IN_DRIVER=12080, KILN_NVRTC=toolkit(name))
    finding = nvrtc_finding(kiln, environment)
    assert not finding["ok"] and problem in finding["detail"]
    assert problem in kiln("build", lenet / "lenet5.onnx", "-o", tmp_path / "engine", env=environment).stderr
