import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln

COMMANDS = ["build", "run", "bench", "check", "inspect", "refit", "doctor", "passes", "ops"]
TWO_INPUTS = "(float[N, 4] x, float[N, 4] y) => (float[N, 4] sum, float[N, 4] gap) { sum = Add(x, y) gap = Sub(x, y) }"
QUICK = ("--warmup", 0, "--iterations", 5)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example(kiln, command):
    assert command in kiln("--help").stdout
    text = kiln(command, "--help").stdout
    assert f"Example:\n  kiln {command}" in text
    assert "--json" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Usage"),
        (["biuld"], "Did you mean 'build'"),
        (["run"], "ENGINE is required"),
        (["build", "m.onnx"], "-o ENGINE"),
        (["build", "m.onnx", "-o", "e", "--precison", "fp16"], "--precision"),
        (["build", "m.onnx", "-o", "e", "--precision", "fp12"], "fp12"),
        (["build", "m.onnx", "-o", "e", "--min-shapes", "x:1xx3"], "not a shape"),
        (["build", "m.onnx", "-o", "e", "-o", "f"], "more than once"),
        (["bench", "e", "--streams", "0"], "from 1 to"),
        (["bench", "e", "--duration", "soon"], "soon"),
        (["ops", "--format", "caffe"], "onnx"),
    ],
)
def test_bad_usage_is_status_2(kiln, tmp_path, words, message):
    result = kiln(*words, status=2, cwd=tmp_path)
    assert message in result.stderr
    assert not result.stdout


def test_build_then_run_gives_the_models_answers(kiln, lenet, lenet_logits, device, tmp_path):
    engine, out = tmp_path / "lenet.kiln", tmp_path / "out.npz"
    ranges = ["--min-shapes=images:1x1x28x28", "--opt-shapes", "4x1x28x28", "--max-shapes", "'images':32x1x28x28"]
    built = kiln.json("build", lenet / "lenet5.onnx", "-o", engine, "--device", device, *ranges)
    assert [built["inputs"][0][key][0] for key in ("min", "opt", "max")] == [1, 4, 32]
    assert built["bytes"] == engine.stat().st_size
    np.save(tmp_path / "x.npy", np.load(lenet / "test_images.npz")["images"][:7])
    kiln("run", engine, "--input", f"images={tmp_path / 'x.npy'}", "-o", out)
    np.testing.assert_allclose(np.load(out)["logits"], lenet_logits[:7], atol=1e-3)


def test_flags_override_a_config_file_and_the_environment(kiln, lenet, tmp_path):
    (tmp_path / "c.json").write_text('{"max_batch_size": 7, "precision": "fp16", "optimization_level": 0}')
    build = ["build", lenet / "lenet5.onnx", "-o", tmp_path / "e.kiln", "--max-batch-size", 9, "--strict-types"]
    from_file = kiln.json(*build, "--config", tmp_path / "c.json")
    from_env = kiln.json(*build, "--config-from-env", env={**os.environ, "KILN_PRECISION": "fp16"})
    for built in (from_file, from_env):
        assert (built["max_batch_size"], built["config"]["precision"], built["config"]["strict_types"]) == (
            9,
            "fp16",
            1,
        )


@pytest.mark.parametrize("kind", ["missing", "empty", "truncated", "foreign", "unsupported"])
def test_a_failed_build_names_the_cause_and_keeps_the_old_engine(kiln, lenet, text_model, tmp_path, kind):
    model, engine = tmp_path / "bad.onnx", tmp_path / "out" / "e.kiln"
    contents = {"empty": b"", "truncated": (lenet / "lenet5.onnx").read_bytes()[:9999], "foreign": b"hello, world\n"}
    if kind in contents:
        model.write_bytes(contents[kind])
    if kind == "unsupported":
        model = text_model("(float[2] x) => (float[2] y) { y = custom.Mystery(x) }")
    engine.parent.mkdir()
    engine.write_text("old")
    assert ("Mystery" if kind == "unsupported" else model.name) in kiln("build", model, "-o", engine, status=1).stderr
    assert [(path.name, path.read_text()) for path in engine.parent.iterdir()] == [("e.kiln", "old")]


def test_an_output_never_replaces_an_input(kiln, text_model):
    model = text_model(TWO_INPUTS)
    before = model.read_bytes()
    for words in (
        ["build", model, "-o"],
        ["run", model, "-o"],
        ["inspect", model, "--html"],
        ["bench", model, "--trace"],
    ):
        assert "also reads it" in kiln(*words, model, status=1).stderr
    assert model.read_bytes() == before


def test_an_output_never_replaces_a_models_weights(kiln, text_model, tmp_path):
    model = text_model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=np.ones(4, np.float32))
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="kept", size_threshold=0)
    before = (tmp_path / "kept").read_bytes()
    assert "also reads it" in kiln("build", model, "-o", tmp_path / "kept", status=1).stderr
    assert (tmp_path / "kept").read_bytes() == before
    (tmp_path / "model.plan").write_bytes(b"an engine of another runtime")
    kiln("build", model, "-o", tmp_path / "model.plan")


def test_preprocess_that_meets_no_image_is_pointed_out(kiln, text_model, tmp_path):
    model = text_model("(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }")
    np.save(tmp_path / "x.npy", np.ones((1, 4), np.float32))
    assert "images alone" in kiln("run", model, "--input", tmp_path / "x.npy", "--preprocess", "scale=2").stderr


def test_inputs_go_by_name_by_archive_or_by_position(kiln, text_model, tmp_path):
    model, x, y = text_model(TWO_INPUTS), np.arange(4.0)[None], np.ones((1, 4), np.float32)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    np.savez_compressed(tmp_path / "named.npz", y=y, x=x)
    np.savez(tmp_path / "ordered.npz", x, y)
    for files in (
        ["y=y.npy", "x=x.npy"],
        ["x.npy", "y.npy"],
        ["named.npz"],
        ["ordered.npz"],
        ["x=named.npz", "y=y.npy"],
    ):
        outputs = kiln.json("run", model, *(f"--input={file}" for file in files), cwd=tmp_path)["outputs"]
        assert list(outputs) == ["sum", "gap"]
        assert outputs["gap"]["values"] == [-1, 0, 1, 2]
    assert "'y' is missing" in kiln("run", model, "-i", "x=x.npy", status=1, cwd=tmp_path).stderr
    assert "no input 'z'" in kiln("run", model, "-i", "z=x.npy", status=1, cwd=tmp_path).stderr
    assert "2 outputs" in kiln("run", model, "-i", "named.npz", "-o", "o.npy", status=1, cwd=tmp_path).stderr


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_run_names_the_classes_of_images(kiln, lenet, lenet_engine, lenet_logits, tmp_path, encoding, newline):
    names = (lenet / "classes.txt").read_text().splitlines()
    (tmp_path / "labels").write_bytes((newline.join(names) + newline * 2).encode(encoding))
    image = ["-i", lenet / "boot.png"]
    rows = kiln.json(
        "run", lenet_engine, *image, *image, "--preprocess", "scale=1", "--labels", tmp_path / "labels", "--top-k", 99
    )["top_k"]
    assert [[entry["label"] for entry in row] for row in rows] == [[names[i] for i in np.argsort(-lenet_logits[0])]] * 2


def test_run_scores_against_the_truth(kiln, lenet, lenet_engine, lenet_logits):
    truth = lenet / "test_labels.npy"
    result = kiln.json("run", lenet_engine, "-i", lenet / "test_images.npz", "--truth", truth)
    assert result["accuracy"] == np.mean(lenet_logits.argmax(1) == np.load(truth))


def test_bench_gives_percentiles_a_profile_and_a_trace(kiln, lenet, device, tmp_path):
    trace = tmp_path / "trace.json"
    options = ["--device", device, "--shapes", "images:2x1x28x28", "--streams", 2, "--profile", "--trace", trace]
    result = kiln.json("bench", lenet / "lenet5.onnx", *QUICK, *options)
    latency = result["latency_ms"]
    assert 0 < latency["min"] <= latency["median"] <= latency["p99"] <= latency["max"]
    assert (result["runs"], result["shapes"]) == (10, {"images": [2, 1, 28, 28]})
    assert result["items_per_second"] == 2 * result["throughput"] > 0
    assert ("latency_with_transfers_ms" in result) == (device == "cuda")
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["name"] for event in events] == [layer["name"] for layer in result["profile"]] != []


def test_bench_gives_inputs_the_sizes_that_they_share(kiln, text_model):
    assert kiln.json("bench", text_model(TWO_INPUTS), *QUICK, "--shapes", "y:5x4")["shapes"] == {
        "x": [5, 4],
        "y": [5, 4],
    }


def changed_lenet(lenet, path):
    """The same model, but for the weights of its second convolution. Gives that node's name."""
    model = onnx.load(lenet / "lenet5.onnx")
    node = [node for node in model.graph.node if node.op_type == "Conv"][1]
    weights = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) * 1.1, weights.name))
    onnx.save(model, path)
    return node.name


def test_check_finds_the_first_layer_that_strays_and_a_refit_mends_it(kiln, lenet, device, tmp_path):
    engine, other = tmp_path / "e.kiln", tmp_path / "other.onnx"
    node = changed_lenet(lenet, other)
    unpadded = ["--disable-passes", "channel_packing"]  # The model has no tensor to compare with padded channels.
    kiln("build", lenet / "lenet5.onnx", "-o", engine, "--device", device, "--optimization-level", 0, *unpadded)
    image = ["-i", lenet / "boot.png", "--preprocess", "scale=1"]
    passed = kiln.json("check", engine, "--against", lenet / "lenet5.onnx", "--layers", *image)
    products = [layer["relative_l2"] for layer in passed["layers"] if layer["op"] in ("Conv", "MatMul")]
    products = [error for error in products if error is not None]  # A GPU has a second kernel for many rows.
    assert len(products) == 5
    assert max(products) < 1e-5
    assert kiln.json("check", engine, "--against", other, *image, status=1)["first_stray_layer"] == node
    kiln("check", engine, "--against", other, *image, "--atol", 100)
    kiln("refit", engine, other, "-o", engine)
    kiln("check", engine, "--against", other, *image)


def test_check_measures_int8_layers(kiln, lenet):
    model, data = lenet / "lenet5.onnx", lenet / "calibration.npz"
    int8 = ["--precision", "int8", "--calibration", data, "--calibrator", "minmax"]
    result = kiln.json("check", model, *int8, "--against", model, "--against-device", "cpu", "-i", data, "--layers")
    errors = [layer["relative_l2"] for layer in result["layers"] if layer["precision"].startswith("int8")]
    assert len(errors) >= 4
    assert all(1e-4 < error < 0.05 for error in errors)


@pytest.mark.parametrize(("value", "status"), [(3, 0), (3.1, 1), (np.nan, 1), (np.inf, 1)])
def test_check_against_saved_outputs(kiln, text_model, tmp_path, value, status):
    np.savez(tmp_path / "in.npz", x=np.full((1, 4), 2.0), y=np.ones((1, 4)))
    np.savez(tmp_path / "out.npz", gap=np.ones((1, 4)), sum=[[3, 3, 3, value]])
    for limit in ([], ["--rtol", 0.01]):
        kiln(
            "check", text_model(TWO_INPUTS), "--against", "out.npz", "-i", "in.npz", *limit, status=status, cwd=tmp_path
        )


def test_inspect_agrees_with_the_library(kiln, lenet_engine):
    engine = tensorkiln.load(lenet_engine)
    assert kiln("inspect", lenet_engine).stdout == engine.summary()
    assert [layer["kernel"] for layer in kiln.json("inspect", lenet_engine)["layers"]] == [
        x.kernel for x in engine.layers
    ]
    assert "cannot change at load" in kiln("inspect", lenet_engine, "--precision", "fp16", status=1).stderr


def test_the_lists(kiln):
    assert "constant_folding" in [row["name"] for row in kiln.json("passes")["passes"]]
    assert "Conv" in kiln.json("ops", "--format", "ONNX")["onnx"]
    assert {"cpu", "cache"} <= {
        word for row in kiln.json("doctor")["findings"] for word in row["topic"].lower().split()
    }
    assert kiln("--version").stdout == f"kiln {tensorkiln.__version__}\n"


def test_results_that_cannot_be_written_are_a_failure(kiln):
    with open("/dev/full", "w") as full:
        assert (
            subprocess.run([kiln.path, "passes"], stdout=full, stderr=subprocess.DEVNULL, check=False).returncode == 1
        )


def test_nvtx_ranges_name_the_layers(kiln, lenet, lenet_engine, tmp_path):
    headers, recorder = Path("/usr/local/cuda/include"), tmp_path / "recorder.so"
    if not (headers / "nvtx3").is_dir():
        pytest.skip("no CUDA toolkit")
    source = Path(__file__).with_name("nvtx_recorder.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source, "-o", recorder], check=True)
    result = kiln(
        "run", lenet_engine, "-i", lenet / "test_images.npz", env={**os.environ, "NVTX_INJECTION64_PATH": recorder}
    )
    layers = tensorkiln.load(lenet_engine).layers
    assert result.stderr.splitlines() == [line for layer in layers for line in (f"push {layer.name}", "pop")]


def test_a_file_with_no_name_goes_to_an_input_that_has_none_yet(kiln, text_model, tmp_path):
    np.save(x := tmp_path / "x.npy", np.full((1, 4), 5, np.float32))
    np.save(y := tmp_path / "y.npy", np.full((1, 4), 2, np.float32))
    kiln("run", text_model(TWO_INPUTS), "--device=cpu", "-i", f"x={x}", "-i", y, "-o", tmp_path / "out.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["gap"], [[3] * 4])
    assert "'y' is not given" in kiln("bench", text_model(TWO_INPUTS), "--device=cpu", "-i", x, *QUICK).stderr


def test_check_does_not_let_boxes_hide_wrong_scores(kiln, text_model, tmp_path):
    graph = "(float[8, 4] x) => (float[8, 8] y) { b = Mul(x, far)  s = %s(x)  y = Concat<axis = 1>(b, s) }"
    right, wrong = (text_model(graph % op, far=np.float32(1e5)) for op in ("Sigmoid", "Tanh"))
    kiln("build", wrong, "--device=cpu", "-o", tmp_path / "e.kiln")
    assert kiln.json("check", tmp_path / "e.kiln", "--against", right, status=1)["outputs"]["y"]["relative_l2"] > 0.1


def test_a_build_does_not_overwrite_its_data(kiln, lenet, images, tmp_path):
    np.save(data := tmp_path / "data.npy", images[:8])
    done = kiln("build", lenet / "lenet5.onnx", "--precision=int8", "--calibration", data, "-o", data, status=1)
    assert "also reads it" in done.stderr


def test_live_calibration_is_not_measured_as_int8(kiln, lenet):
    done = kiln("bench", lenet / "lenet5.onnx", "--device=cpu", "--precision=int8", "--calibration=live", status=1)
    assert "live calibration" in done.stderr


@pytest.mark.parametrize("flag", ["--signature=serving", "--params=other.params"])
def test_a_setting_for_another_format_is_not_ignored_silently(kiln, lenet, flag):
    assert "nothing to a model from ONNX" in kiln("inspect", lenet / "lenet5.onnx", "--device=cpu", flag).stderr
