"""A full disk or a kill, in the middle of each thing that is written."""

import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_models import normal, parse

import tensorkiln

OLD = b"TRT-8600, and what else was there before"  # A cache replaces only a file that starts as one.


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def room_for(size):
    """Options for a process in which a write past `size` bytes fails, as on a full disk."""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    return {"preexec_fn": limit}


@pytest.fixture
def words(lenet, lenet_engine, tmp_path):
    """Fills in a command line, and leaves an old file at its {out}."""
    (tmp_path / "out").write_bytes(OLD)
    paths = {"model": lenet / "lenet5.onnx", "engine": lenet_engine, "images": lenet / "test_images.npz"}
    return lambda line: [word.format(out=tmp_path / "out", **paths) for word in line.split()]


@pytest.mark.parametrize(
    "line",
    [
        "build {model} --device cpu --optimization-level 0 -o {out}",
        "refit {engine} {model} -o {out}",
        "export {engine} --format onnx -o {out}",
        "run {engine} -i {images} -o {out}",
        "inspect {engine} --html {out}",
        "bench {engine} --warmup 0 --iterations 1 --trace {out}",
        "trtexec --loadEngine={engine} --warmUp=0 --duration=0 --exportTimes={out}",
    ],
    ids=lambda line: line.split()[0],
)
def test_a_full_disk_keeps_the_old_file(kiln, words, tmp_path, line):
    assert f"cannot write '{tmp_path / 'out'}': File too large" in kiln(*words(line), status=1, **room_for(100)).stderr
    assert files_in(tmp_path) == {"out": OLD}


@pytest.mark.parametrize("room", [100, "the engine alone"])
def test_a_full_disk_keeps_the_repository(kiln, lenet_engine, tmp_path, room):
    export = ["export", lenet_engine, "--format", "triton", "-o", tmp_path]
    kiln(*export)
    before, size = files_in(tmp_path), room if room == 100 else lenet_engine.stat().st_size
    assert "cannot write" in kiln(*export, status=1, **room_for(size)).stderr
    assert files_in(tmp_path) == before
    assert kiln.json(*export)["version"] == 2


@pytest.mark.parametrize("call", ["e.save(out)", "e.export_onnx(out)", "tensorkiln.publish(e, out + 's', 'm')"])
def test_a_kill_keeps_the_old_file(lenet_engine, tmp_path, call):
    """The limit's own signal kills the process halfway through a write, with no chance to tidy up."""
    engine, out = tensorkiln.load(lenet_engine), tmp_path / "out"
    out.write_bytes(OLD)
    tensorkiln.publish(engine, tmp_path / "outs", "m")
    before = files_in(tmp_path)
    script = "import signal, sys, tensorkiln; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    script += f"e, out = tensorkiln.load(sys.argv[1]), sys.argv[2]; {call}"
    done = subprocess.run([sys.executable, "-B", "-c", script, lenet_engine, out], **room_for(50_000))
    assert done.returncode == -signal.SIGXFSZ
    # A file system with no unnamed files keeps the half-written one, under a hidden name.
    assert {name: data for name, data in files_in(tmp_path).items() if ".kiln-" not in name} == before
    assert tensorkiln.publish(engine, tmp_path / "outs", "m").version == 2


def test_a_replaced_file_keeps_its_permissions(lenet_engine, tmp_path):
    (tmp_path / "private").touch(0o600)
    tensorkiln.load(lenet_engine).save(tmp_path / "private")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_read_only_file_is_not_replaced(lenet_engine, tmp_path):
    (tmp_path / "kept").touch(0o444)
    with pytest.raises(tensorkiln.Error, match="Permission denied"):
        tensorkiln.load(lenet_engine).save(tmp_path / "kept")


def test_a_calibration_cache_that_cannot_be_written_is_a_warning(kiln, words, tmp_path):
    line = "inspect {model} --device cpu --precision int8 --calibration {images} --calibration-iters 1"
    done = kiln(*words(line + " --calibrator minmax --calibration-cache {out}"), **room_for(50))
    assert f"the calibration cache is not saved: cannot write '{tmp_path / 'out'}'" in done.stderr
    assert files_in(tmp_path) == {"out": OLD}


def build_tuned(cache, size=8):
    """A layer that the CPU times, and so caches."""
    w, x = normal(32, 32, 3, 3) / 17, normal(1, size, size, 32)
    body = "a = Transpose<perm = [0, 3, 1, 2]>(x)  b = Conv(a, w)  y = Transpose<perm = [0, 2, 3, 1]>(b)"
    model = parse(f"g (float[1, {size}, {size}, 32] x) => (float[1, ?, ?, 32] y) {{ {body} }}", w=w)
    engine = tensorkiln.build(model, device="cpu", optimization_level=2, threads=1, timing_cache=cache)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    np.testing.assert_allclose(engine.run([x])["y"], np.einsum("nhwcij,ocij->nhwo", windows, w), atol=1e-4)


def test_a_damaged_timing_cache_never_fails_a_build(tmp_path):
    build_tuned(tmp_path)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-4], whole.replace(b"=", b"=x"), np.random.default_rng(0).bytes(500)):
        path.write_bytes(damaged)
        build_tuned(tmp_path)
    as_from_windows = b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n")
    path.write_bytes(as_from_windows)
    build_tuned(tmp_path)
    assert path.read_bytes() == as_from_windows, "the layer was timed again"


def test_a_timing_cache_that_cannot_be_written_is_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    build_tuned(tmp_path / "file" / "cache")
    assert "timing cache" in caplog.text


def test_builds_share_a_timing_cache(tmp_path, caplog):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(build_tuned, [tmp_path] * 12, range(8, 20)))
    assert (len(list(tmp_path.iterdir())), caplog.text) == (1, "")
