"""Build requests and the repositories that they write. tests/frameworks serves these with a real Triton."""

import json
import re
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from recorded_exports import assert_matches, exports, recorded
from served_models import difference, sums

import tensorkiln
from tensorkiln import BuildRequest

EXPORTS = exports("tensorflow")
CONFIG = """
name: "m" backend: "python" max_batch_size: 7
input { name: "x:0" data_type: TYPE_FP32 format: FORMAT_NONE dims: [4] }
input { name: "y:0" data_type: TYPE_FP32 format: FORMAT_NONE dims: [4] }
output { name: "z:0" data_type: TYPE_FP32 dims: [4] }
dynamic_batching {}
instance_group { kind: KIND_CPU }
"""


@pytest.fixture
def keys(tmp_path):
    return {
        "serving_type": "tensorrt",
        "model_name": "m",
        "input_model": str(difference(tmp_path / "model.onnx")),
        "export_path": str(tmp_path / "repository"),
        "max_batch_size": 7,
        "device": "cpu",
    }


def run(keys, **more):
    return BuildRequest.from_json(keys | more).run()


def config_of(published):
    return " ".join((published.folder.parent / "config.pbtxt").read_text().split())


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_request_writes_config_version_and_archive(keys, tmp_path):
    published = run(keys)
    files = files_in(tmp_path / "repository")
    assert sorted(files) == ["m/1/model.kiln", "m/1/model.py", "m/config.pbtxt", "m_1.zip"]
    assert config_of(published).split() == CONFIG.split()
    with zipfile.ZipFile(published.archive) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} | {"m_1.zip": files["m_1.zip"]} == files
    x = np.arange(28, dtype=np.float32).reshape(7, 4)
    np.testing.assert_array_equal(tensorkiln.load(published.folder / "model.kiln").run([3 * x, x])["z:0"], 2 * x)


def test_versions_count_up_and_are_never_overwritten(keys, tmp_path):
    assert [run(keys).version, run(keys, version=9).version, run(keys).version] == [1, 9, 10]
    shutil.rmtree(tmp_path / "repository/m/10")
    before = files_in(tmp_path / "repository")
    for version in 9, 10:
        with pytest.raises(ValueError, match="never overwritten"):
            run(keys, version=version)
    assert files_in(tmp_path / "repository") == before


def test_an_older_version_leaves_the_config_of_the_newest(keys):
    run(keys, version=5)
    assert "max_batch_size: 7" in config_of(run(keys, version=2, max_batch_size=3))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_new_export_keeps_edits_and_brings_its_own_changes(keys, newline):
    config = run(keys).folder.parent / "config.pbtxt"
    edited = (
        config.read_text().replace("dynamic_batching {}\n", "# max_batch_size: 7\n").replace("KIND_CPU", "KIND_AUTO")
    )
    edited += "version_policy { all {} }\n"
    config.write_text(edited, newline=newline)
    run(keys)
    assert config.read_text() == edited
    run(keys, max_batch_size=3)
    assert config.read_text() == edited.replace("\nmax_batch_size: 7", "\nmax_batch_size: 3")


def test_an_edit_that_a_new_version_would_undo_stops_the_export(keys, tmp_path):
    config = run(keys).folder.parent / "config.pbtxt"
    config.write_text(config.read_text().replace("max_batch_size: 7", "max_batch_size: 5"))
    assert "max_batch_size: 5" in config_of(run(keys))
    before = files_in(tmp_path / "repository")
    with pytest.raises(ValueError, match=r"config.pbtxt.*`max_batch_size`"):
        run(keys, max_batch_size=3)
    assert files_in(tmp_path / "repository") == before
    config.unlink()
    assert "max_batch_size: 3" in config_of(run(keys, max_batch_size=3))


def test_edits_outlive_the_archives(keys):
    published = run(keys)
    config = published.folder.parent / "config.pbtxt"
    config.write_text(edited := config.read_text().replace("dynamic_batching {}\n", ""))
    published.archive.unlink()
    run(keys)
    assert config.read_text() == edited


def test_simultaneous_exports_each_get_a_version(keys, tmp_path):
    engine = tensorkiln.build(keys["input_model"])
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: tensorkiln.publish(engine, tmp_path / "repository", "m"), range(6))
    assert sorted(published.version for published in results) == [1, 2, 3, 4, 5, 6]


def test_what_a_killed_export_left_is_cleared(keys, tmp_path):
    (tmp_path / "repository/m/.staging").mkdir(parents=True)
    (tmp_path / "repository/m/.staging/half").write_text("half")
    assert sorted(files_in(run(keys).folder)) == ["model.kiln", "model.py"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_name": "../m"}, "plain name"),
        ({"model_name": None}, "model_name"),
        ({"export_path": "models\0"}, "NUL"),
        ({"export_path": None}, "export_path"),
        ({"input_model": None}, "names no model"),
        ({"input_model": "missing.onnx"}, "missing.onnx"),
        ({"version": -1}, "version"),
        ({"serving_type": "openvino"}, "serving_type"),
        ({"input_formats": ["channels_first"]}, "1 entries.*2 inputs"),
        ({"input_formats": ["nchw", None]}, "channels_first"),
        ({"input_names": ["x:0", "w"]}, "'w'"),
        ({"input_shapes": [[5], [5]]}, "input_shapes"),
        ({"export_pth": "x"}, "Did you mean 'export_path'"),
    ],
    ids=str,
)
def test_a_bad_request_writes_nothing(keys, change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(keys, **change)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_leading_dimensions_must_agree(keys, tmp_path):
    with pytest.raises(ValueError, match=r"^Inconsistent batch size specification\.$"):
        run(keys, input_model=difference(tmp_path / "mixed.onnx", y_shape=(1, 4)))


def test_a_model_of_one_fixed_batch_is_served_up_to_the_maximum(keys, tmp_path):
    published = run(keys, input_model=difference(tmp_path / "fixed.onnx", (3, 4), (3, 4)))
    assert config_of(published).split() == CONFIG.split()


@pytest.mark.parametrize("shape", [[4], [1, 4], [None, 4]], ids=str)
def test_input_shapes_may_leave_out_the_batch(keys, shape, tmp_path):
    model = difference(tmp_path / "open.onnx", ("N", "w"), ("N", "w"))
    assert config_of(run(keys, input_model=model, input_shapes=[shape, shape])).split() == CONFIG.split()


def test_formats_follow_the_names_and_convert_nothing(keys, tmp_path):
    model = difference(tmp_path / "images.onnx", ("N", 3, 5, 6), ("N", 3, 5, 6))
    config = config_of(run(keys, input_model=model, input_names=["y:0", "x:0"], input_formats=["channels_last", None]))
    assert re.findall(r'name: "(\S+)" \S+ \S+ format: FORMAT_(\w+) dims: \[3, 5, 6\]', config) == [
        ("x:0", "NONE"),
        ("y:0", "NHWC"),
    ]


def test_a_result_without_a_batch_turns_batching_off(keys, tmp_path, caplog):
    config = config_of(run(keys, input_model=sums(tmp_path / "sums.onnx", 0)))
    assert "max_batch_size: 0" in config
    assert "dynamic_batching" not in config
    assert "will not be batched" in caplog.text


def test_a_result_that_pairs_rows_turns_batching_off(text_model, tmp_path):
    model = text_model("(float[N, 4] x) => (float[N, N] y) { t = Transpose(x)  y = MatMul(x, t) }")
    assert "max_batch_size: 0" in config_of(tensorkiln.publish(tensorkiln.build(model, device="cpu"), tmp_path, "m"))


def test_a_request_may_fall_back_on_onnx_runtime(text_model, tmp_path):
    model = text_model("(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }")
    keys = {"input_model": model, "export_path": tmp_path, "model_name": "m", "device": "cpu"}
    run(keys, fallback="onnxruntime", exclude=["Relu"])
    assert tensorkiln.load(tmp_path / "m/1/model.kiln").run([np.float32([[-1, 2, 0, 3]])])["y"].sum() == 5


def test_a_frozen_graph_from_the_environment(tmp_path):
    folder = EXPORTS / "scenarios/arithmetic"
    variables = {
        "MODEL_NAME": "m",
        "EXPORT_PATH": tmp_path,
        "FROZEN_GRAPH_PATH": folder / "model",
        "OUTPUT_NAMES": "y1",
    }
    published = BuildRequest.from_env(variables | {"MAX_BATCH_SIZE": "64", "INPUT_NAMES": "x0,x1"}).run()
    assert "max_batch_size: 64" in config_of(published)
    inputs, expected = recorded(folder)
    results = tensorkiln.load(published.folder / "model.kiln").run([inputs["x0:0"], inputs["x1:0"]])
    assert_matches(results, {"y1:0": expected["y1:0"]})


def test_the_command_takes_a_request_and_flags_win(keys, kiln, tmp_path):
    (tmp_path / "request.json").write_text(json.dumps(keys | {"max_batch_size": 2}))
    assert kiln.json("build", "--config", tmp_path / "request.json", "--max-batch-size", 7)["version"] == 1
    assert (tmp_path / "repository/m/config.pbtxt").read_text().split() == CONFIG.split()
    variables = {f"KILN_{key.upper()}": str(value) for key, value in keys.items()}
    assert kiln.json("build", "--config-from-env", env=variables)["archive"] == str(tmp_path / "repository/m_2.zip")


def test_the_command_exports_the_same_from_an_engine(keys, kiln, tmp_path):
    (tmp_path / "settings.json").write_text('{"max_batch_size": 7, "device": "cpu"}')
    kiln("build", keys["input_model"], "--config", tmp_path / "settings.json", "-o", tmp_path / "m.kiln")
    kiln("export", tmp_path / "m.kiln", "--format", "triton", "-o", tmp_path / "exported")
    run(keys)
    exported, requested = files_in(tmp_path / "exported"), files_in(tmp_path / "repository")
    assert sorted(exported) == sorted(requested)
    assert exported["m/config.pbtxt"] == requested["m/config.pbtxt"]
