import dataclasses
import gc
import logging
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln
from tensorkiln import Config, Input, Precision, TensorSpec

DENSE = "(float[N, 4] x) => (float[N, 3] y) { p = MatMul(x, w) y = Add(p, b) }"
W, B = np.arange(12, dtype=np.float32).reshape(4, 3), np.array([1, 2, 3], np.float32)
X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def dense(text_model):
    return text_model(DENSE, w=W, b=B)


def test_a_model_is_a_path_bytes_or_a_message(dense):
    for model in (dense, str(dense), dense.read_bytes(), onnx.load(dense)):
        np.testing.assert_array_equal(tensorkiln.build(model).run({"x": X})["y"], X @ W + B)
    with pytest.raises(tensorkiln.InvalidError, match="int"):
        tensorkiln.build(3)


def test_an_engine_describes_itself(dense, device):
    engine = tensorkiln.build(dense, Config(max_batch_size=3), device=device, max_batch_size=8)
    assert engine.inputs == [TensorSpec("x", np.float32, ("N", 4))]
    assert (engine.inputs[0].min, engine.outputs[0].max, engine.max_batch_size) == ((1, 4), (8, 3), 8)
    assert {spec.name: spec.shape for spec in engine.weights} == {"w": (4, 3), "b": (3,)}
    assert [(layer.op, layer.device) for layer in engine.layers] == [("MatMul", engine.device)]
    assert (len(engine.segments), engine.config.max_batch_size, engine.precision_report) == (1, 8, None)
    assert engine.device.startswith(device)


@pytest.mark.parametrize(
    "x",
    [X.astype(">f4"), X.astype(float), X.tolist(), np.asfortranarray(X), X[::-1, ::-2].repeat(2, 1)[::-1], X[:, ::-1],
     np.broadcast_to(X[0], (5, 4)), X.astype(ml_dtypes.bfloat16),
     np.frombuffer(b"\0" + X.tobytes(), "f4", -1, 1)[None, :4]],
)  # fmt: skip
def test_any_strides_and_float_types_are_taken(dense, x):
    y = tensorkiln.build(dense).run([x])["y"]
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y, np.asarray(x, np.float32) @ W + B)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"z": X}, "'z'"), ({}, "'x'"), ([X, X], "1 input"), ([X[0]], "'x'"), ([X.T], "'x'"), (X, "mapping"),
     ([[["a"] * 4]], "numbers"), ([[[1], [1, 2]]], "not an array"), ([X * 1j], "numbers"), ({1: X}, "string")],
)  # fmt: skip
def test_bad_inputs_are_value_errors(dense, inputs, message):
    with pytest.raises(tensorkiln.Error, match=message) as caught:
        tensorkiln.build(dense).run(inputs)
    assert isinstance(caught.value, ValueError)


def test_a_conversion_never_changes_an_integer(text_model):
    engine = tensorkiln.build(text_model("(int32[N] x) => (int32[N] y) { y = Neg(x) }"))
    assert engine.run([[1, 2]])["y"].tolist() == [-1, -2]
    for values in ([2**31], [0.5]):
        with pytest.raises(ValueError, match="'x'"):
            engine.run([values])


def test_results_belong_to_the_caller_in_any_thread(dense, device):
    engine = tensorkiln.build(dense, device=device)
    batches = [np.full((n % 5 + 1, 4), n, np.float32) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x, run=engine.run: run([x])["y"], batches))
    del engine
    gc.collect()
    for x, y in zip(batches, results, strict=True):
        np.testing.assert_array_equal(y, x @ W + B)
        assert y.flags.writeable


def test_a_context_runs_on_the_callers_buffers(dense, device):
    context = tensorkiln.build(dense, device=device).context()
    x, y = X.copy(), np.full((3, 3), -1, np.float32)
    context.warmup({"x": (2, 4)})
    context.bind("x", x)
    context.bind("y", y)
    x += 1
    context.enqueue()
    context.synchronize()
    assert context.output_shape("y") == (2, 3)
    np.testing.assert_array_equal(y, [*((X + 1) @ W + B), [-1] * 3])
    for name, buffer in [("x", X.astype(float)), ("x", X.tolist()), ("y", np.broadcast_to(y, y.shape)), ("y", y.T)]:
        with pytest.raises(ValueError, match=name):
            context.bind(name, buffer)
    context.bind("y", y[:1])
    with pytest.raises(ValueError, match="'y'"):
        context.enqueue()


def test_an_engine_pickles_and_loads_in_another_process(lenet_engine, images, lenet_logits):
    script = "import pickle, sys; e, x = pickle.load(sys.stdin.buffer); pickle.dump(e.run([x]), sys.stdout.buffer)"
    sent = pickle.dumps((tensorkiln.load(lenet_engine), images[:9]))
    answer = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True, check=True)
    np.testing.assert_allclose(pickle.loads(answer.stdout)["logits"], lenet_logits[:9], atol=1e-3)
    assert not answer.stderr


def test_refit_takes_a_mapping_or_a_file_and_is_all_or_nothing(dense, device, tmp_path):
    engine = tensorkiln.build(dense, device=device)
    engine.refit({"w": (W * 2).astype(float), "b": B.tolist()})
    np.testing.assert_array_equal(engine.run([X])["y"], X @ W * 2 + B)
    np.savez(tmp_path / "w.npz", w=W * 3, b=-B)
    engine.refit(tmp_path / "w.npz")
    for weights in ({"w": W, "c": B}, {"w": W, "b": W}, 7):
        with pytest.raises(tensorkiln.InvalidError):
            engine.refit(weights)
    np.testing.assert_array_equal(tensorkiln.load(engine.serialize()).run([X])["y"], X @ W * 3 - B)


def test_configs_compare_by_value_and_pickle():
    config = Config(precision="FP16", inputs=[Input("x", min=(1, 4), max=(8, 4))], constants={"k": np.float32(2)})
    assert config == config.replace(precision=Precision.FP16) == pickle.loads(pickle.dumps(config))
    assert config != config.replace(constants={"k": np.float32(3)})
    assert Config(max_batch_size=None) == Config() != Config(max_batch_size=7)
    assert (str(config.precision), config.cuda_graph, config.threads) == ("fp16", True, None)
    with pytest.raises(ValueError, match="max_batch_size"):
        Config(max_batch=7)


def test_unset_settings_read_as_the_librarys_defaults():
    values = {name: getattr(Config(), name) for name in tensorkiln._native.settings()}
    assert Config(**values) == Config()


def test_an_input_generates_arrays_in_its_range():
    arrays = Input(min=(1, 2), opt=(2, 2), max=(50, 2), value_range=(3, 5), dtype=np.int32).generate()
    assert [(array.shape, array.dtype) for array in arrays] == [((n, 2), np.int32) for n in (1, 2, 50)]
    assert 3 <= arrays[2].min() < arrays[2].max() <= 5


def test_progress_reaches_a_callback_that_can_cancel(dense):
    def progress(step, fraction):
        steps.append((step, fraction))

    steps, alive = [], weakref.ref(progress)
    engine = tensorkiln.build(dense, progress=progress)
    assert steps
    assert all(step and 0 <= fraction <= 1 for step, fraction in steps)
    del progress
    assert engine.device
    assert alive() is None
    with pytest.raises(ZeroDivisionError):
        tensorkiln.build(dense, progress=lambda *_: 1 / 0)


def test_messages_go_through_logging(lenet_engine, caplog, capfd):
    with caplog.at_level(logging.INFO, "tensorkiln"):
        assert tensorkiln.load(lenet_engine, device="reference").replanned
    assert any(record.name == "tensorkiln" and "again" in record.message for record in caplog.records)
    assert capfd.readouterr() == ("", "")


def test_an_error_in_the_callers_data_reaches_the_caller(dense):
    def batches():
        yield X
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        tensorkiln.build(dense, precision="int8", calibration=batches())


def test_a_build_reports_the_error_that_it_measured(lenet, images):
    engine = tensorkiln.build(
        lenet / "lenet5.onnx", precision="int8", calibration=np.split(images[:64], 8), tolerance=0.1
    )
    report = dataclasses.asdict(engine.precision_report)
    assert 0 < report["errors"]["logits"] <= 0.1
    assert report["held_out"]
    assert tensorkiln.load(engine.serialize()).precision_report == engine.precision_report


def test_a_read_only_output_is_refused_under_its_short_name(text_model):
    model = text_model('(float[2] x) => (float[2] "y:0") { "y:0" = Relu(x) }')
    buffer = np.zeros(2, np.float32)
    buffer.flags.writeable = False
    with pytest.raises(tensorkiln.InvalidError, match="read-only"):
        tensorkiln.build(model, device="cpu").context().bind("y", buffer)


def test_a_config_does_not_change_through_its_lists():
    config = tensorkiln.Config(exclude=["a"])
    config.exclude.append("b")
    assert config.exclude == ["a"]
