"""Files that change under an engine or a build, and outputs that name a file which the same call reads."""

import os
import pickle
import shutil

import numpy as np
import onnx
import pytest
from onnx_models import normal, oracle, parse
from PIL import Image

import tensorkiln

IDS = np.array([0, 700, 1023])
SMALL = parse("g (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))


def large(seed):
    """Its table is read in place and also packed; `w` is only packed, so a loaded engine gives its memory up."""
    return parse(
        """g (int64[n] ids) => (float[n, 1024] y) {
            a = Gather(table, ids)  b = MatMul(a, w)  c = Tanh(b)  y = MatMul(c, table)
        }""",
        table=normal(1024, 1024, seed=seed) / 32,
        w=normal(1024, 1024, seed=seed + 1),
    )


def assert_answers_as(engine, model):
    np.testing.assert_allclose(engine.run([IDS])["y"], oracle(model).run(None, {"ids": IDS})[0], atol=2e-3)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    for seed in (0, 2):
        tensorkiln.build(large(seed), device="cpu", optimization_level=0).save(folder / str(seed))
    return folder / "0", folder / "2"


@pytest.fixture
def path(engines, tmp_path):
    return shutil.copyfile(engines[0], tmp_path / "model.kiln")


@pytest.fixture(params=["copied over", "truncated"])
def spoil(request, engines, path):
    return lambda: shutil.copyfile(engines[1], path) if request.param == "copied over" else os.truncate(path, 0)


def test_an_engine_outlives_the_contents_of_its_file(engines, path, spoil, tmp_path):
    engine = tensorkiln.load(path)
    spoil()
    assert_answers_as(engine, large(0))
    for read_weights in (
        engine.serialize,
        lambda: engine.save(tmp_path / "backup"),
        lambda: engine.export_onnx(tmp_path / "backup"),
        lambda: engine.refit({"table": normal(1024, 1024)}),
        lambda: pickle.dumps(engine),
    ):
        with pytest.raises(ValueError, match="was overwritten"):
            read_weights()
    assert not (tmp_path / "backup").exists()
    shutil.copyfile(engines[0], path)
    assert engine.serialize() == path.read_bytes()


@pytest.mark.parametrize("replace", [os.unlink, lambda path: tensorkiln.build(SMALL).save(path)])
def test_a_file_that_is_deleted_or_renamed_over_is_still_there_to_save(engines, path, replace):
    engine = tensorkiln.load(path)
    replace(path)
    assert engine.serialize() == engines[0].read_bytes()


def test_a_refitted_engine_no_longer_needs_its_file(path, spoil):
    engine = tensorkiln.load(path)
    engine.refit({"w": normal(1024, 1024, seed=1)})
    spoil()
    assert_answers_as(tensorkiln.load(engine.serialize()), large(0))


def test_a_file_that_changes_during_a_load_is_refused(path, spoil):
    with pytest.raises(ValueError, match="changed while it was being read"):
        tensorkiln.load(path, progress=lambda step, fraction: step == "packing weights" and spoil())


@pytest.mark.parametrize("external", [False, True])
def test_a_model_may_be_saved_again_during_its_build(tmp_path, external):
    onnx.save(large(0), tmp_path / "model.onnx", save_as_external_data=external, location="weights")

    def truncate(step, fraction):
        for file in tmp_path.iterdir() if step == "planning" else ():
            os.truncate(file, 0)

    engine = tensorkiln.build(tmp_path / "model.onnx", device="cpu", optimization_level=0, progress=truncate)
    assert_answers_as(engine, large(0))


def test_a_graph_is_not_joined_to_the_weights_of_its_successor(tmp_path):
    def save(seed):
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(large(seed), tmp_path / "model.onnx", save_as_external_data=True, location="weights")

    save(0)
    with pytest.raises(ValueError, match="changed while it was being read"):
        tensorkiln.build(tmp_path / "model.onnx", progress=lambda step, fraction: step == "reading" and save(2))


@pytest.mark.parametrize("name", ["model.onnx", "weights", "data/1.npy", "validation.npy", "link", "data/../weights"])
def test_a_calibration_cache_replaces_nothing_that_the_build_reads(tmp_path, name):
    model = onnx.load_from_string(SMALL.SerializeToString())
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "data").mkdir()
    for array in ("data/0.npy", "data/1.npy", "validation.npy"):
        np.save(tmp_path / array, normal(32, 8))
    (tmp_path / "link").symlink_to("model.onnx")
    before = (tmp_path / name).read_bytes()
    data = {"calibration": tmp_path / "data", "validation": tmp_path / "validation.npy", "calibration_iters": 1}
    with pytest.raises(ValueError, match=r"also reads it|other than a cache"):
        tensorkiln.build(tmp_path / "model.onnx", precision="int8", calibration_cache=tmp_path / name, **data)
    assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize("live", [False, True])
def test_a_calibration_cache_replaces_no_file_of_another_kind(tmp_path, live):
    np.save(path := tmp_path / "x.npy", normal(32, 8))
    data = "live" if live else [np.load(path, mmap_mode="r")]
    with pytest.raises(ValueError, match="other than a cache"):
        tensorkiln.build(SMALL, precision="int8", calibration=data, calibration_cache=path)
    np.testing.assert_array_equal(np.load(path), normal(32, 8))


def test_a_calibration_cache_may_lie_among_the_data(tmp_path):
    np.save(tmp_path / "x.npy", normal(32, 8))
    for _ in range(2):
        tensorkiln.build(SMALL, precision="int8", calibration=tmp_path, calibration_cache=tmp_path / "cache")
    assert (tmp_path / "cache").read_text().startswith("TRT-")


def test_a_dump_does_not_replace_the_model(tmp_path):
    onnx.save(SMALL, tmp_path / "00-read.txt", format="protobuf")
    with pytest.raises(ValueError, match="also reads it"):
        tensorkiln.build(tmp_path / "00-read.txt", dump_ir=tmp_path)


def test_a_command_keeps_every_file_that_it_reads(kiln, lenet, tmp_path):
    (settings := tmp_path / "settings.json").write_text("{}")
    labels = shutil.copy(lenet / "classes.txt", tmp_path)
    Image.new("L", (28, 28)).save(photo := tmp_path / "photo.png")
    model, int8 = lenet / "lenet5.onnx", ["--precision=int8", "--calibration", tmp_path]
    for words, message in (
        (["build", model, "--config", settings, "-o", settings], "also reads it"),
        (["run", model, "-i", photo, "--labels", labels, "-o", labels], "also reads it"),
        (["build", model, *int8, "-o", photo], "also reads it"),
        (["build", model, *int8, "--calibration-cache", tmp_path / "new", "-o", tmp_path / "new"], "two things"),
    ):
        assert message in kiln(*words, "--device=cpu", "--preprocess=scale=1", status=1).stderr
