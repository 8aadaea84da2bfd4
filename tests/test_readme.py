"""Follows the README, and runs the examples, as a new user would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

ROOT = Path(__file__).parents[1]
SET_UP_COMMANDS = ("git", "cd", "pip", "export", "python3", ".", "scripts/install-packages.sh")


def run(words, **options):
    result = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, f"{words}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def test_every_code_block_works(kiln, lenet, images, tmp_path):
    """The demo's model stands for the reader's own. Set-up lines are run by CI and by `make test-packages`."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(lenet / "lenet5.onnx", tmp_path / "model.onnx")
    shutil.copy(lenet / "calibration.npz", tmp_path)
    np.save(tmp_path / "images.npy", images[:4])
    environment = os.environ | {"PATH": f"{Path(kiln.path).parent}:{os.environ['PATH']}"}
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    assert {"sh", "python"} <= {language for language, _ in blocks} <= {"sh", "python", "text"}
    for block in (block for language, block in blocks if language == "sh"):
        for line in re.split(r"\n| && ", block.replace("\\\n", "").replace("build/default/bin/", "")):
            words = line.partition("#")[0].split()
            if words[:1] == ["make"]:
                run(["make", "--dry-run", *words[1:]], cwd=ROOT)
            elif words and words[0] not in SET_UP_COMMANDS:
                run(line, shell=True, cwd=tmp_path, env=environment)
    run([sys.executable, "-c", "\n".join(block for language, block in blocks if language == "python")], cwd=tmp_path)


def test_a_separate_project_uses_the_installed_package(kiln, lenet, lenet_engine, lenet_logits, tmp_path):
    build, prefix = Path(kiln.path).parents[1], tmp_path / "prefix"
    if not (build / "cmake_install.cmake").exists():
        pytest.skip("the command is not in a build folder")
    run(["cmake", "--install", build, "--prefix", prefix])
    run(["cmake", "-S", ROOT / "examples" / "cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}"])
    run(["cmake", "--build", tmp_path])
    assert run([tmp_path / "classify", lenet_engine, lenet / "boot.png"]).endswith(
        f"class {lenet_logits[0].argmax()}\n"
    )
    assert run([prefix / "bin" / "kiln", "--version"]) == kiln("--version").stdout


@pytest.mark.integration
def test_the_training_script_writes_a_model_that_works(lenet, images, tmp_path):
    pytest.importorskip("torch")
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    run([sys.executable, lenet / "train.py", "--epochs", "1", "--output", tmp_path])
    logits = onnxruntime.InferenceSession(tmp_path / "lenet5.onnx").run(None, {"images": images})[0]
    assert np.mean(logits.argmax(1) == np.load(tmp_path / "test_labels.npy")) > 0.8
