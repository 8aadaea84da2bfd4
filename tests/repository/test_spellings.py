"""Settings from JSON and the environment."""

import pytest

from tensorkiln import BuildRequest, Config

SAME = [
    ({"max_batch_size": 7}, {"max_batch_size": 7}),
    ({"max_batch_size": "7"}, {"max_batch_size": 7}),
    ({"max_batch_size": None, "data_type": None, "int8_calibrator": None}, {}),
    ({"data_type": "FP16"}, {"precision": "fp16"}),
    ({"data_type": "float16", "enable_fp16": "yes", "enable_int8": 0}, {"precision": "fp16"}),
    ({"precision_mode": "Int8", "enable_fp16": True}, {"precision": "int8"}),
    ({"enable_int8": 1, "enable_fp16": 1}, {"precision": "int8"}),
    ({"enable_int8": "TRUE", "enable_fp16": "no"}, {"precision": "int8"}),
    ({"enable_fp16": False, "enable_strict_types": 0}, {}),
    ({"enable_strict_types": "1"}, {"strict_types": True}),
    ({"int8_calibrator": "minmax"}, {"calibrator": "minmax"}),
    ({"calibration_dataset": "pictures"}, {"calibration": "pictures"}),
]
CONTRADICTIONS = [
    {"data_type": "FP16", "precision_mode": "INT8"},
    {"data_type": "FP32", "enable_fp16": 1},
    {"data_type": "FP16", "enable_fp16": 0},
    {"data_type": "FP16", "enable_int8": 1},
    {"precision_mode": "INT8", "enable_int8": "false"},
]


def variables(settings, prefix="", case=str.upper):
    return {case(prefix + key): "" if value is None else str(value) for key, value in settings.items()}


@pytest.mark.parametrize(("theirs", "ours"), SAME, ids=str)
def test_configs_that_mean_the_same_are_equal(theirs, ours):
    expected = Config(**ours)
    assert expected.to_dict() == ours
    assert Config.from_json(theirs) == Config(**theirs) == expected
    for prefix, case in ("", str.upper), ("", str.lower), ("kiln_", str.upper):
        assert Config.from_env(variables(theirs, prefix, case)) == expected


@pytest.mark.parametrize("settings", CONTRADICTIONS, ids=str)
def test_a_contradiction_is_refused(settings):
    with pytest.raises(ValueError, match="contradicts"):
        Config.from_json(settings)
    with pytest.raises(ValueError, match="contradicts"):
        Config.from_env(variables(settings))


def test_a_calibrator_object_may_have_adliks_name():
    class Calibrator:
        def get_batch_size(self):
            return 1

        def get_batch(self, names):
            return None

    calibrator = Calibrator()
    assert Config.from_json({"int8_calibrator": calibrator}) == Config(calibrator=calibrator) != Config()


def test_our_variables_win_under_any_spelling():
    bare = {"MAX_BATCH_SIZE": "7", "ENABLE_INT8": "1", "ENABLE_STRICT_TYPES": "1"}
    ours = {"KILN_MAX_BATCH_SIZE": "3", "KILN_PRECISION": "fp32", "KILN_STRICT_TYPES": "no", "KILN_THREADS": "2"}
    assert Config.from_env(bare | ours) == Config(max_batch_size=3, precision="fp32", threads=2)


def test_unrelated_variables_are_ignored():
    unrelated = {"DEVICE": "eth0", "PRECISION": "3", "VERSION": "1.2", "MODEL_NAME": "m", "KILN_CORPUS": "/data"}
    assert Config.from_env(unrelated) == Config()


def test_the_environment_is_read_only_on_request(monkeypatch):
    monkeypatch.setenv("KILN_MAX_BATCH_SIZE", "5")
    assert Config().max_batch_size is None
    assert Config.from_env().max_batch_size == 5


def test_an_environment_file_from_windows():
    lines = {"\ufeffMAX_BATCH_SIZE": '"7"\r', "ENABLE_FP16": " Yes\r"}
    assert Config.from_env(lines) == Config(max_batch_size=7, precision="fp16")


def test_a_file_as_people_write_it(tmp_path):
    lines = [
        "\ufeff// for production",
        "{",
        '  "max_batch_size": "8",  // at most',
        '  /* "threads": 1, */ "dump_ir": "a//b#c\\"/*",',
        '  "outputs": ["y", "z"], "cuda_graph": 0, "tolerance": {"y": "0.5"}',
        "}",
    ]
    (tmp_path / "settings.json").write_bytes("\r\n".join(lines).encode())
    assert Config.from_json(tmp_path / "settings.json") == Config(
        max_batch_size=8, dump_ir='a//b#c"/*', outputs=["y", "z"], cuda_graph=False, tolerance={"y": 0.5}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"max_batchsize": 1}', "Did you mean 'max_batch_size'"),
        (b'{"enable_fp61": null}', "Did you mean 'enable_fp16'"),
        (b'{"model_name": "m"}', "BuildRequest"),
        (b'{"enable_fp16": "maybe"}', "enable_fp16.*true or false"),
        (b'{"data_type": "FP12"}', "data_type"),
        (b'{"max_batch_size": "many"}', "max_batch_size"),
        (b'{"threads": 1, "threads": 2}', "twice"),
        (b'{"strict_types": true, "enable_strict_types": 0}', "contradicts"),
        (b'// note\n{"threads" 1}', "line 2"),
        (b"[1]", "must be an object"),
        (b"", "malformed"),
        (b'{"a": ' + b"[" * 100_000, "nested more than"),
        (b'{"threads": 1,}', "no trailing commas"),
        (b'{"threads": 1} # one', "comments start with //"),
        ("{}".encode("utf-16"), "save it as UTF-8"),
        ("{}".encode("utf-16-le"), "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(text, message, tmp_path):
    (tmp_path / "settings.json").write_bytes(text)
    with pytest.raises(ValueError, match=f"settings.json.*{message}"):
        Config.from_json(tmp_path / "settings.json")


def test_a_bad_variable_is_named():
    with pytest.raises(ValueError, match="MAX_BATCH_SIZE"):
        Config.from_env({"MAX_BATCH_SIZE": "-1"})
    with pytest.raises(ValueError, match="differ"):
        Config.from_env({"MAX_BATCH_SIZE": "1", "max_batch_size": "2"})


@pytest.mark.parametrize("key", ["ONNX", "FROZEN_GRAPH", "SAVED_MODEL", "CHECKPOINT", "PADDLE_PADDLE"])
def test_a_request_reads_the_same_from_both(key):
    shared = {"model_name": "m", "export_path": "out", "version": 3, "serving_type": "tensorrt", "max_batch_size": 4}
    lists = {"input_names": ["x", "y"], "output_names": ["z"], "input_shapes": [[3, 8, 8], [None]]}
    words = {"INPUT_NAMES": "x, y", "OUTPUT_NAMES": "z", "INPUT_SHAPES": "[3,8,8],[None]"}
    request = BuildRequest.from_json(
        shared | lists | {"input_model": "model", "input_formats": ["channels_first", None]}
    )
    words |= {f"{key}_PATH": "model", "INPUT_FORMATS": "channels_first,"}
    assert request == BuildRequest.from_env(variables(shared) | words)
    assert (request.input_model, request.export_path, request.model_name, request.version) == ("model", "out", "m", 3)
    assert (request.input_formats, request.input_shapes) == (("channels_first", None), ((3, 8, 8), (-1,)))
    assert ([item.name for item in request.config.inputs], request.config.outputs) == (["x", "y"], ["z"])


def test_adliks_signature_keys_choose_the_signature():
    request = {"input_model": "saved_model", "signature_keys": "predict", "optimize_offline": True}
    variables = {"SAVED_MODEL_PATH": "saved_model", "SIGNATURE_KEYS": "predict", "OPTIMIZE_OFFLINE": "1"}
    from_json = BuildRequest.from_json(request | {"input_signatures": ["a", "b"], "output_signatures": ["c"]})
    assert from_json == BuildRequest.from_env(variables | {"INPUT_SIGNATURES": "a,b", "OUTPUT_SIGNATURES": "c"})
    assert (from_json.config, from_json.input_signatures) == (Config(signature="predict"), ("a", "b"))
    assert Config.from_env(variables | {"KILN_SIGNATURE": "other"}).signature == "other"
    with pytest.raises(ValueError, match="contradicts"):
        Config.from_json({"signature": "one", "signature_keys": "other"})


def test_adliks_lists_of_signatures_and_layers():
    assert Config.from_json({"signature_keys": ["other"]}) == Config(signature="other")
    with pytest.raises(ValueError, match="several signatures"):
        Config.from_json({"signature_keys": ["one", "other"]})
    request = {"model_name": "m", "input_model": "m.onnx", "export_path": "repository"}
    theirs = BuildRequest.from_json(request | {"input_layer_names": ["x"], "output_layer_names": ["y"]})
    assert ([each.name for each in theirs.config.inputs], list(theirs.config.outputs)) == (["x"], ["y"])
