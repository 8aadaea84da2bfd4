"""The installed library, as a C programmer meets it."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from tiny_decoders import Oracle, decoder

import tensorkiln

ROOT = Path(__file__).parents[2]


def run(*words, **options):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, f"{words}\n{result.stdout}\n{result.stderr}"
    return result.stdout


@pytest.fixture(scope="module")
def libraries(kiln, tmp_path_factory):
    """The library folder of an installation that has been moved."""
    build, folder = Path(kiln.path).parents[1], tmp_path_factory.mktemp("installed")
    if not (build / "cmake_install.cmake").exists():
        pytest.skip("the command is not in a build folder")
    run("cmake", "--install", build, "--prefix", folder / "first")
    return next((folder / "first").rename(folder / "moved").rglob("libkiln.so")).parent


def compiled(source, libraries, folder):
    flags = run(
        "pkg-config", "--cflags", "--libs", "tensorkiln", env=os.environ | {"PKG_CONFIG_PATH": f"{libraries}/pkgconfig"}
    )
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    run("cc", *strict, source, *flags.split(), f"-Wl,-rpath,{libraries}", "-o", folder / "program")
    return folder / "program"


def test_the_example_needs_only_a_c_compiler(libraries, lenet, images, lenet_logits, tmp_path):
    program = compiled(ROOT / "examples" / "c" / "classify.c", libraries, tmp_path)
    images[:20].tofile(tmp_path / "images.bin")
    printed = run(program, lenet / "lenet5.onnx", tmp_path / "images.bin")
    assert printed.splitlines() == [f"class {best}" for best in lenet_logits[:20].argmax(1)]
    assert re.search(r"NEEDED.*\[libkiln\.so\.\d+\]", run("readelf", "-d", program))


def test_every_function_and_its_wrong_arguments(libraries, text_model, tmp_path):
    weight = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
    path = text_model("(float[n, 3] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=weight)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"names": "cat,dog"})
    onnx.save(model, path)
    np.savez(tmp_path / "doubled.npz", w=2 * weight)
    program = compiled(Path(__file__).with_name("checks.c"), libraries, tmp_path)
    assert run(program, path, tmp_path / "doubled.npz", tmp_path / "saved.kiln") == f"{tensorkiln.__version__}\n"
    x = {"x": np.ones((1, 3), np.float32)}
    assert np.array_equal(
        tensorkiln.load(tmp_path / "saved.kiln").run(x)["y"], onnxruntime.InferenceSession(path).run(None, x)[0]
    )


def test_state_and_generation(libraries, tmp_path):
    (path := tmp_path / "decoder.onnx").write_bytes(decoder())
    printed = run(compiled(Path(__file__).with_name("generation.c"), libraries, tmp_path), path)
    expected = [Oracle(path).greedy(prompt, 5) for prompt in ([3, 1, 4], [6])]
    assert np.loadtxt(printed.splitlines(), int).T.tolist() == expected


def test_the_library_exports_the_public_headers_and_nothing_else(libraries):
    headers = re.sub(r"//.*", "", "".join(path.read_text() for path in (ROOT / "include" / "kiln").iterdir()))
    symbols = [line[19:] for line in run("nm", "-DC", "--defined-only", libraries / "libkiln.so").splitlines()]
    names = {re.match(r"(?:typeinfo for )?([\w:~]+)", symbol)[1] for symbol in symbols}
    public = set(re.findall(r"\w+", headers)) - {"Impl", "std"}
    assert {name for name in names if not public.issuperset(re.findall(r"\w+", name))} == {"kiln::innermost_job"}
    functions = set(re.findall(r"^(?!using|typedef|extern)\w[^(){};=]* (\w+)\([^;]*\);$", headers, re.MULTILINE))
    assert len(functions) > 50
    assert functions - {name.removeprefix("kiln::") for name in names} == set()
