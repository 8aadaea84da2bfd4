import logging
import mmap
import struct
from pathlib import Path

import numpy as np
import pytest
from onnx_models import normal
from small_nets import Net, answer, build, distance, error, images, int8_nodes, residual_cnn, right_answer

import tensorkiln

_, CNN = residual_cnn()
LAYERS = {"a", "b", "c", "shortcut", "d", "e", "f", "head"}


def int8(model=CNN, device="cpu", **settings):
    return build(model, device, precision="int8", **settings)


class Calibrator:
    def __init__(self, batches, cache=None):
        self.batches, self.cache = list(batches), cache

    def get_batch_size(self):
        return len(self.batches[0][0])

    def get_batch(self, names):
        return self.batches.pop() if self.batches else None

    def read_calibration_cache(self):
        return self.cache

    def write_calibration_cache(self, cache):
        self.cache = cache


def test_tensors_stay_in_8_bits_from_layer_to_layer(device):
    engine = int8(device=device, calibration=[images(32)])
    assert int8_nodes(engine) >= LAYERS
    assert "stem" not in int8_nodes(engine)
    assert 1e-4 < error(engine, CNN, images(9, seed=2)) < 0.02
    others = [layer for layer in engine.layers if layer.op not in ("Conv", "MatMul", "Concat", "Transpose")]
    assert len(others) <= 4  # The input's rounding, the max pool, and the average with its rounding.


@pytest.mark.parametrize("method", ["entropy", "minmax", "percentile", "mse"])
def test_each_method(method):
    engine = int8(calibration=(images(8, seed) for seed in range(8)), calibrator=method)
    assert engine.precision_report.method.startswith(method)
    assert error(engine, CNN, images(9, seed=20)) < 0.03


def test_the_default_method_is_chosen_by_measured_error():
    net = Net()
    model = net.model(net.Tanh(net.dense(net.input("x", ["n", 32]), 32, 32)))
    data, unseen = normal(1024, 32), normal(64, 32, seed=2)
    data[np.arange(0, 1024, 32), np.arange(32)] = 80  # In too many rows to be corrupt, and in every channel.
    chosen, minmax = (error(int8(model, calibration=[data], calibrator=way), model, unseen) for way in (None, "minmax"))
    assert chosen < minmax / 4


def test_channels_that_calibration_saw_as_quiet_are_not_clipped():
    """Each sample wakes one channel of many, as a classifier's last features do."""
    net = Net()
    model = net.model(net.dense(net.Relu(net.input("x", ["n", 128])), 128, 16))
    data = normal(128, 128) * np.float32(0.1) + np.eye(128, dtype=np.float32) * 10
    assert error(int8(model, calibration=[data[:32]]), model, data[32:]) < 0.03


def test_a_relu_result_uses_all_256_steps():
    net = Net()
    model = net.model(net.MatMul(net.Relu(net.input("x", ["n", 16])), np.eye(16, dtype=np.float32)))
    x = np.arange(256, dtype=np.float32).reshape(16, 16)
    np.testing.assert_allclose(answer(int8(model, calibration=[x], calibrator="minmax"), x), x, atol=1e-3)


@pytest.mark.parametrize("depthwise", [False, True])
def test_equalisation_rescues_uneven_channels(device, depthwise):
    net, spread = Net(), np.geomspace(1, 200, 16, dtype=np.float32)
    if depthwise:
        x = net.Relu(net.Conv(net.input("x", ["n", 16, 4, 4]), net.normal(16, 16, 1, 1) * spread[:, None, None, None]))
        model = net.model(net.Conv(x, net.normal(16, 1, 3, 3) / spread[:, None, None, None], group=16, pads=[1] * 4))
    else:
        x = net.LayerNormalization(net.input("x", ["n", 16]), spread)
        model = net.model(net.MatMul(x, net.normal(16, 16) / spread[:, None]))
    data = normal(256, 16, 4, 4) if depthwise else normal(256, 16)
    engine = int8(model, device, calibration=[data])
    assert "equalisation" in engine.precision_report.method
    assert error(engine, model, data) < 0.04


def test_a_detector_keeps_its_scores(device):
    net = Net()
    x = net.Transpose(net.Cast(net.input("frames", ["n", 16, 16, 3], np.uint8), to=1), perm=[0, 3, 1, 2])
    x = net.conv(net.Div(x, 255.0), 3, 16)
    x = net.conv(net.Mul(x, net.Sigmoid(x)), 16, 16, name="body")
    x = net.Mul(x, net.Sigmoid(x))
    boxes, scores = net.conv(x, 16, 4, 1, name="boxes"), net.conv(x, 16, 8, 1, name="scores")
    model = net.model(net.Concat(net.Mul(net.Sigmoid(boxes), 640.0), net.Sigmoid(scores), axis=1))
    frames = np.random.default_rng(0).integers(0, 256, (20, 16, 16, 3), np.uint8)
    engine = int8(model, device, calibration=[frames[:16]])
    assert int8_nodes(engine) >= {"body", "boxes", "scores"}
    actual, expected = answer(engine, frames[16:]), right_answer(model, frames[16:])
    assert distance(actual[:, :4], expected[:, :4]) < 0.01
    assert distance(actual[:, 4:], expected[:, 4:]) < 0.01


def test_files_and_folders_calibrate_as_arrays_do(tmp_path):
    data = images(32)
    np.save(tmp_path / "all.npy", data)
    np.savez(tmp_path / "all.npz", x=data)
    (tmp_path / "parts").mkdir()
    for index, part in enumerate(np.split(data, 4)):
        np.save(tmp_path / "parts" / f"{index}.npy", part)
    expected = answer(int8(calibration=[data], calibrator="minmax"), data)
    for name in ("all.npy", "all.npz", "parts"):
        assert distance(answer(int8(calibration=tmp_path / name, calibrator="minmax"), data), expected) < 0.01


def test_memory_does_not_grow_with_the_data():
    def batches():
        for index in range(400):
            if index in (150, 399):
                pages.append(int(Path("/proc/self/statm").read_text().split()[1]))
            yield np.full((1, 256, 256), index, np.float32)

    net, pages = Net(), []
    int8(net.model(net.dense(net.input("x", ["n", 256, 256]), 256, 1)), calibration=batches(), calibrator="minmax")
    assert (pages[1] - pages[0]) * mmap.PAGESIZE < 16 << 20  # The batches in between hold 62 MiB.


def test_a_cache_serves_a_slice_of_a_tensor_that_it_names(tmp_path):
    net = Net()
    first_row = net.Gather(net.input("x", ["n", 4, 8]), np.int64(0), axis=1)
    model = net.model(net.dense(first_row, 8, 8, "dense"))
    (tmp_path / "cache").write_text("TRT-8600-MinMaxCalibration\nx: 3d010a14\n")
    engine = int8(model, calibration_cache=tmp_path / "cache")
    assert "dense" in int8_nodes(engine)
    assert error(engine, model, normal(5, 4, 8)) < 0.03


def test_a_folder_of_images(tmp_path, lenet):
    (tmp_path / "boot.png").write_bytes((lenet / "boot.png").read_bytes())
    assert int8_nodes(int8(calibration=tmp_path, preprocess={"scale": 1 / 255})) >= LAYERS


def test_a_calibrator_object_writes_a_cache_that_is_enough(caplog):
    first = Calibrator([images(4, seed)] for seed in range(8))
    assert int8_nodes(int8(calibrator=first)) >= LAYERS
    assert first.cache.startswith(b"TRT-")
    second = Calibrator([[images(4)]], first.cache)
    engine = int8(calibrator=second)
    assert len(second.batches) == 1
    assert int8_nodes(engine) >= LAYERS
    assert error(engine, CNN, images(9, seed=20)) < 0.03
    assert "skipped" in caplog.text
    assert "match no tensor" not in caplog.text


def test_settings_that_have_no_effect_are_pointed_out(caplog):
    int8(calibration=[images(4)], calibration_iters=1)
    assert "no effect" not in caplog.text
    assert "images alone" not in caplog.text
    build(CNN, "cpu", calibration_iters=5)
    assert "`calibration_iters` has no effect" in caplog.text
    int8(calibration=[images(4)], preprocess={"scale": 0.5})
    assert "images alone" in caplog.text


def test_a_calibrator_with_a_damaged_cache_is_asked_for_batches(caplog):
    def cache_after(cache):
        int8(calibrator=(calibrator := Calibrator([[images(4)]], cache)))
        return calibrator.cache

    whole = cache_after(None)
    for damaged in (b"\0" * 40, whole[:-4], whole.replace(b": ", b"?: ")):
        caplog.clear()
        assert cache_after(damaged) == whole
        assert "its cache is of no use" in caplog.text


def test_a_calibrator_may_give_addresses_on_the_gpu(cuda):
    torch = pytest.importorskip("torch")
    batches = [images(4, seed) for seed in range(8)]
    on_gpu = [torch.from_numpy(batch).cuda() for batch in batches]
    by_array, by_address = Calibrator([batch] for batch in batches), Calibrator([each.data_ptr()] for each in on_gpu)
    by_address.get_batch_size = lambda: 4
    for calibrator in (by_array, by_address):
        int8(device=cuda, calibrator=calibrator)
    assert by_address.cache == by_array.cache


def test_a_cache_holds_the_steps_of_the_models_own_tensors(tmp_path):
    net = Net()
    x = net.Relu(net.conv(net.input("x", ["n", 8, 5, 5]), 8, 8), name="inner: 1")
    model, data = net.model(net.conv(x, 8, 8)), normal(8, 8, 5, 5)
    int8(model, calibration=[data], calibrator="minmax", calibration_cache=tmp_path / "cache")
    entries = dict(line.rsplit(": ", 1) for line in (tmp_path / "cache").read_text().splitlines()[1:])
    ranges = {name: 127 * struct.unpack(">f", bytes.fromhex(bits))[0] for name, bits in entries.items()}
    assert ranges["x"] == pytest.approx(np.abs(data).max())
    assert ranges[x] == pytest.approx(right_answer(net.model(x), data).max(), 1e-5)


def test_a_cache_reaches_tensors_whose_layout_changes(tmp_path):
    net = Net()
    first = net.Conv(net.input("x", ["n", 8, 6, 6]), net.normal(8, 8, 1, 1, scale=0.3))
    pooled = net.AveragePool(net.conv(first, 8, 8, name="second"), kernel_shape=[2, 2])
    model = net.model(net.conv(pooled, 8, 8, name="third"))
    (tmp_path / "cache").write_text(f"TRT-8600-MinMaxCalibration\nx: 3d400000\n{first}: 3d400000\n{pooled}: 3d400000\n")
    engine = int8(model, calibration_cache=tmp_path / "cache")
    assert int8_nodes(engine) >= {"second", "third"}
    assert error(engine, model, normal(4, 8, 6, 6)) < 0.05


def test_unmatched_and_missing_cache_names_are_counted(tmp_path, caplog):
    net = Net()
    model = net.model(net.dense(net.Relu(net.dense(net.input("x", ["n", 8]), 8, 8, "first")), 8, 8, "second"))
    (tmp_path / "cache").write_bytes(
        b"\xef\xbb\xbfTRT-8XXX-EntropyCalibration2 \r\nx: 3d010a14\r\n(Unnamed* 1): a14\r\n"
    )
    nodes = int8_nodes(int8(model, calibration_cache=tmp_path / "cache"))
    assert "first" in nodes
    assert "second" not in nodes
    assert "1 of its 2 names match no tensor" in caplog.text
    assert "1 of 2 layers" in caplog.text


def test_real_caches(corpus):
    folder = corpus / "trt_calib"
    for cache in (folder / "nvdla_resnet50" / "resnet50.txt", folder / "cudla_yolov5" / "qat2ptq.cache"):
        name, bits = cache.read_text().splitlines()[1].rsplit(":", 1)
        limit = 127 * struct.unpack(">f", int(bits, 16).to_bytes(4, "big"))[0]
        net = Net()
        model = net.model(net.MatMul(net.input(name, [1, 8]), np.eye(8, dtype=np.float32)))
        clipped = answer(int8(model, calibration_cache=cache), np.full((1, 8), 1e6, np.float32))
        np.testing.assert_allclose(clipped, limit, 1e-5)
    with pytest.raises(tensorkiln.InvalidError, match="not in TensorRT's format"):
        int8(calibration_cache=folder / "ort_style" / "calibration.cache")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "INT8 needs the range of each tensor"),
        ({"calibration": []}, "data is empty"),
        ({"calibration": [normal(2, 3, 5, 5)]}, r"batch 1.*has the shape"),
        ({"calibration": [{"y": images(1), "z": images(1)}]}, "lacks the input 'x'"),
        ({"calibration": [images(1)], "calibrator": "best"}, "best"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(tensorkiln.InvalidError, match=message):
        int8(**settings)


def test_a_weight_of_zero_builds(device, caplog):
    net = Net()
    model = net.model(net.Mul(np.zeros(4, np.float32), net.Add(net.input("x", ["n", 4]), net.input("y", ["n", 4]))))
    calibrator = Calibrator([normal(3, 4, seed=seed), normal(3, 4)] for seed in range(16))
    engine = int8(model, device, calibrator=calibrator, strict_types=True)
    assert not calibrator.batches
    assert calibrator.cache.startswith(b"TRT-")
    np.testing.assert_array_equal(answer(engine, normal(3, 4), normal(3, 4)), np.zeros((3, 4)))
    assert any(record.levelno == logging.WARNING and "wide" in record.message for record in caplog.records)


@pytest.mark.parametrize("seen", [0, np.nan])
def test_a_tensor_seen_only_as_zero_or_nan_stays_wide(seen, caplog):
    net = Net()
    x, y = net.input("x", ["n", 8]), net.input("y", ["n", 8])
    model = net.model(net.dense(x, 8, 8, "silent"), net.dense(y, 8, 8, "heard"))
    engine = int8(model, calibration=[(np.full((64, 8), seen, np.float32), normal(64, 8))])
    assert "heard" in int8_nodes(engine)
    assert "only zeros or NaN" in caplog.text
    assert error(engine, model, normal(4, 8), normal(4, 8)) < 2e-3


def test_refit_requantises_and_drops_bias_correction(device, tmp_path):
    net = Net()
    x = net.Relu(net.conv(net.input("x", ["n", 8, 5, 5]), 8, 16))
    y, data = net.conv(x, 16, 8), np.abs(normal(64, 8, 5, 5))
    cache = tmp_path / "cache"
    engine = int8(net.model(y), device, calibration=[data], calibrator="minmax", calibration_cache=cache)
    net.weights = {name: array + net.normal(*array.shape, scale=0.01) for name, array in net.weights.items()}
    assert error(engine, net.model(y), data) > 0.05
    engine.refit(net.weights)
    assert error(engine, net.model(y), data) < 0.02


def test_an_engine_whose_live_calibration_fails_goes_on_in_fp32(lenet, images, lenet_logits, caplog):
    impossible = {"tolerance": 1e-4, "layer_precisions": {"Conv": "int8"}}
    live = {"precision": "int8", "calibration": "live", "calibration_iters": 4}
    engine = tensorkiln.build(lenet / "lenet5.onnx", device="cpu", **live, **impossible)
    for rows in np.arange(56).reshape(7, 8):
        np.testing.assert_allclose(engine.run([images[rows]])["logits"], lenet_logits[rows], atol=1e-4)
    assert caplog.text.count("stays in FP32") == 1
    with pytest.raises(tensorkiln.Error, match="tolerance"):
        engine.finish_calibration()
