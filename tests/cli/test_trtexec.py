import json

import numpy as np
import pytest
from served_models import difference

import tensorkiln

QUICK = ("--warmUp=0", "--duration=0", "--iterations=3")


@pytest.fixture
def model(tmp_path):
    return difference(tmp_path / "model.onnx")


@pytest.fixture
def built(kiln, tmp_path):
    def build(model, *flags):
        path = tmp_path / "built.plan"
        kiln(
            "trtexec",
            f"--onnx={model}",
            f"--saveEngine={path}",
            "--skipInference",
            "--builderOptimizationLevel=0",
            *flags,
        )
        return tensorkiln.load(path)

    return build


def both(flag, batch):
    return f"--{flag}='x:0':{batch}x4,'y:0':{batch}x4"


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ([], {"precision": "tf32", "optimization_level": 0}),
        (["--noTF32", "--workspace=16"], {"precision": "fp32", "max_workspace_bytes": 16 << 20}),
        (["--fp16", "--memPoolSize=workspace:0.5G"], {"precision": "fp16", "max_workspace_bytes": 1 << 29}),
        (["--bf16", "--refit", "--useCudaGraph", "--device=cpu"], {"precision": "bf16", "cuda_graph": True}),
        (["--stronglyTyped"], {"precision": None}),
        (["--stronglyTyped", "--fp16", "--int8", "--fp8", "--int4"], {"precision": None}),
        (
            ["--fp16", "--layerOutputTypes=Sub:fp32", "--layerPrecisions=Cast:int32"],
            {"layer_precisions": {"Sub": "fp32"}},
        ),
        (["--best"], {"precision": "fp16"}),
        (
            ["--fp16", "--layerPrecisions=*:fp16,Sub:fp32", "--precisionConstraints=obey"],
            {"layer_precisions": {"*": "fp16", "Sub": "fp32"}, "strict_types": True},
        ),
    ],
    ids=str,
)
def test_flags_become_settings(built, model, flags, settings):
    config = built(model, *flags).config
    assert {name: getattr(config, name) for name in settings} == settings


def test_shapes_with_quoted_names(built, model):
    spec = built(model, both("minShapes", 2), both("optShapes", 3), both("maxShapes", 9), both("shapes", 5)).inputs[1]
    assert (spec.name, spec.min, spec.opt, spec.max) == ("y:0", (2, 4), (3, 4), (9, 4))
    assert built(model, both("shapes", 5)).inputs[0].shape == (5, 4)


def test_a_wildcard_stands_for_the_inputs_that_are_not_named(kiln, built, model, tmp_path):
    assert [spec.shape for spec in built(model, "--shapes='*:0':2x4").inputs] == [(2, 4), (2, 4)]
    engine = built(model, "--minShapes=*:1x4", "--optShapes=*:2x4", "--maxShapes=*:8x4")
    assert [(spec.min, spec.opt, spec.max) for spec in engine.inputs] == [((1, 4), (2, 4), (8, 4))] * 2
    np.ones((3, 4), np.float32).tofile(tmp_path / "ones.bin")
    np.zeros((3, 4), np.float32).tofile(tmp_path / "zeros.bin")
    line = ["trtexec", "--loadEngine=built.plan", "--shapes=*:3x4", "--loadInputs=*:ones.bin,'y:0':zeros.bin", *QUICK]
    kiln(*line, "--dumpRawBindingsToFile", "--inputIOFormats=fp32:chw,fp32:chw", cwd=tmp_path)
    assert np.fromfile(tmp_path / "z_0.output.3.4.fp32.raw", np.float32).tolist() == [1] * 12
    assert "matches no input" in kiln("trtexec", f"--onnx={model}", "--shapes=input_*:2x4", status=1).stderr


def test_a_name_without_sizes_is_a_scalar(built, text_model):
    model = text_model("(float[n] x, float s) => (float[n] y) { y = Mul(x, s) }")
    assert [spec.shape for spec in built(model, "--shapes=x:3,s:").inputs] == [(3,), ()]


def test_one_engine_covers_every_profile(built, model):
    small = ["--profile=0", both("minShapes", 2), both("optShapes", 3), both("maxShapes", 4)]
    spec = built(model, *small, "--profile=1", both("optShapes", 16), "--useProfile=1").inputs[0]
    assert (spec.min, spec.opt, spec.max) == ((2, 4), (16, 4), (16, 4))


def test_refitting_and_deserializing(kiln, built, text_model, tmp_path):
    text = "(float[2] x) => (float[2] y) { y = Mul(x, w) }"
    built(text_model(text, w=np.float32([1, 2])))
    other = text_model(text, w=np.float32([5, 7]))
    np.ones(2, np.float32).tofile(tmp_path / "ones.bin")
    line = ["trtexec", "--loadEngine=built.plan", "--loadInputs=x:ones.bin", "--dumpOutput", *QUICK]
    report = kiln.json(*line, f"--onnx={other}", "--timeRefit", "--dumpRefit", cwd=tmp_path)
    assert (report["outputs"][0]["values"], report["refittable"]) == ([1, 2], ["w"]) and report["refit_ms"] > 0
    assert kiln.json(*line, f"--onnx={other}", "--refitFromOnnx", cwd=tmp_path)["outputs"][0]["values"] == [5, 7]
    assert kiln.json(*line, f"--refitFromOnnx={other}", cwd=tmp_path)["outputs"][0]["values"] == [5, 7]
    report = kiln.json(*line, "--timeDeserialize", cwd=tmp_path)
    assert report["deserialize_ms"] > 0 and "runs" not in report
    assert tensorkiln.__version__ in kiln(*line, "--getPlanVersionOnly", cwd=tmp_path).stdout


def test_a_saved_engine_runs_on_raw_inputs(kiln, built, model, tmp_path):
    built(model)
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    x.tofile(tmp_path / "x.bin")
    np.save(tmp_path / "y.npy", 3 * x)
    line = ["trtexec", "--loadEngine=built.plan", "--loadInputs='x:0':x.bin,'y:0':y.npy", *QUICK]
    exports = ["--exportOutput=out.json", "--exportTimes=times.json", "--exportProfile=profile.json"]
    report = kiln.json(*line, both("shapes", 2), *exports, "--infStreams=2", "--dumpProfile", cwd=tmp_path)
    outputs, times, profile = (json.loads((tmp_path / flag.split("=")[1]).read_text()) for flag in exports)
    assert outputs == [{"name": "z:0", "dimensions": "2x4", "values": (-2 * x).ravel().tolist()}]
    assert len(times) == report["runs"] == 6
    assert min(run["computeMs"] for run in times) == report["latency_ms"]["min"]
    assert [row["name"] for row in profile[1:]] == [row["name"] for row in report["profile"]]
    (tmp_path / "x.bin").write_bytes(bytes(5))
    assert "has 5 bytes" in kiln(*line, both("shapes", 2), status=1, cwd=tmp_path).stderr


def test_int8_takes_a_cache_and_without_one_is_only_timed(kiln, built, lenet, tmp_path):
    model, cache = lenet / "lenet5.onnx", tmp_path / "lenet.cache"
    settings = {"precision": "int8", "calibrator": "minmax", "optimization_level": 0}
    tensorkiln.build(model, calibration=lenet / "calibration.npz", calibration_cache=cache, **settings)
    assert "int8" in {layer.precision for layer in built(model, "--int8", "--fp16", f"--calib={cache}").layers}

    line = ["trtexec", f"--onnx={model}", "--int8", "--builderOptimizationLevel=0", *QUICK]
    timed = kiln(*line, "--dumpLayerInfo")
    assert "int8" in timed.stdout
    assert "speed alone" in timed.stderr
    assert "wrong answers" in kiln(*line, f"--saveEngine={tmp_path}/wrong.plan", status=1).stderr
    assert not (tmp_path / "wrong.plan").exists()


def test_flags_without_a_meaning_are_warned_of(kiln, model, tmp_path):
    cache = tmp_path / "timing.cache"
    cache.write_bytes(b"TensorRT's")
    idle = ["--useSpinWait", "--tacticSources=-CUDNN", "--memPoolSize=dlaSRAM:1", "--weightless", "--asyncFileReader"]
    idle += [
        "--stripAllWeights",
        "--l2LimitForTiling=0",
        "--useDLACore=-1",
        "--markDebug=z:0",
        "--noSpinWait",
        "--tuningSearch=fast",
        "--optShapesCalib=x:1x4",
    ]
    result = kiln("trtexec", f"--onnx={model}", f"--timingCacheFile={cache}", *idle, *QUICK)
    assert result.stderr.count("has no meaning here") == len(idle)
    assert "Throughput" in result.stdout
    assert cache.read_bytes() == b"TensorRT's"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--int4", "change the results"),
        ("--inputIOFormats=fp16:chw", "change the results"),
        ("--loadRefOutputs=z:z.bin", "kiln check"),
        ("--sparsity=force", "change the results"),
        ("--saveengine=x", "Did you mean '--saveEngine'"),
        ("--shapes", "--shapes=NAME"),
        ("model.onnx", "not a flag"),
        ("--workspace=lots", "not a size"),
        ("--outputIOFormats=fp32:hwc", "change the results"),
        ("--profile=1", "no --profile=0"),
    ],
)
def test_bad_flags_are_refused(kiln, model, flag, message):
    assert message in kiln("trtexec", f"--onnx={model}", flag, status=2).stderr
