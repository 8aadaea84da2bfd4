import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_models import normal, parse

import tensorkiln

FORMAT_1 = Path(__file__).parent / "format_1"
RELEASE_0_2 = Path(__file__).parent / "format_1_release_0_2"
FP8 = Path(__file__).parent / "format_1_fp8"


def lookup():
    return parse("g (int64[N] i) => (float[N, 8] y) { rows = Gather(table, i)\n y = Tanh(rows) }", table=normal(9, 8))


@pytest.fixture(scope="module")
def saved():
    return tensorkiln.build(lookup(), device="cpu").serialize()


def test_an_engine_loads_in_another_process(lenet, device, tmp_path):
    engine = tensorkiln.build(lenet / "lenet5.onnx", device=device, optimization_level=0)
    engine.save(tmp_path / "é ngine")
    np.save(tmp_path / "x.npy", x := normal(3, 1, 28, 28) * 99)
    script = (
        "import numpy, tensorkiln; numpy.save('y.npy', tensorkiln.load('é ngine').run([numpy.load('x.npy')])['logits'])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), engine.run([x])["logits"])


def test_saving_a_loaded_engine_gives_the_same_bytes(saved):
    assert tensorkiln.load(saved).serialize() == saved
    assert pickle.loads(pickle.dumps(tensorkiln.load(saved))).serialize() == saved


def test_every_truncation_and_every_flipped_byte_is_refused(saved):
    for at in range(len(saved)):
        for damaged in (saved[:at], saved[:at] + bytes([saved[at] ^ 1 << at % 8]) + saved[at + 1 :]):
            with pytest.raises(ValueError, match=r"empty|truncated|damaged|not a Tensorkiln engine"):
                tensorkiln.load(damaged)


def test_an_engine_outlives_its_model_and_its_own_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(lookup().SerializeToString())
    engine = tensorkiln.build(path, device="cpu")
    path.write_bytes(b"")
    engine.save(path)
    loaded = tensorkiln.load(path)
    loaded.save(path)
    for each in (engine, loaded):
        np.testing.assert_allclose(each.run([[8]])["y"], np.tanh(normal(9, 8)[8:]), atol=1e-6)


def test_an_engine_moves_only_when_asked(saved, device, caplog):
    assert (tensorkiln.load(saved).device, tensorkiln.load(saved).replanned) == ("cpu", False)
    moved = tensorkiln.load(saved, device=device)
    assert moved.device.startswith(device)
    assert moved.replanned == (device != "cpu") == ("planned again" in caplog.text)
    back = tensorkiln.load(moved.serialize(), device="cpu")
    for each in (moved, back):
        np.testing.assert_allclose(each.run([[3]])["y"], np.tanh(normal(9, 8)[3:4]), atol=1e-6)


def test_a_stale_kernel_cache_plans_again(cuda, lenet, monkeypatch):
    engine = tensorkiln.build(lenet / "lenet5.onnx", device=cuda, precision="fp16", optimization_level=0)
    assert not tensorkiln.load(engine.serialize()).replanned
    monkeypatch.setenv("KILN_CUDA_KERNELS", "portable")
    if tensorkiln.build(lenet / "lenet5.onnx", engine.config).layers == engine.layers:
        pytest.skip("this GPU has only one set of kernels")
    loaded, x = tensorkiln.load(engine.serialize()), normal(3, 1, 28, 28) * 99
    assert loaded.replanned
    np.testing.assert_allclose(loaded.run([x])["logits"], engine.run([x])["logits"], atol=0.05)


def test_load_refuses_what_it_cannot_honour(saved):
    with pytest.raises(ValueError, match="`replan` is off"):
        tensorkiln.load(saved, device="reference", replan=False)
    with pytest.raises(ValueError, match="`precision` is a setting of a build"):
        tensorkiln.load(saved, precision="fp16")
    with pytest.raises(ValueError, match="must be built"):
        tensorkiln.load(lookup().SerializeToString())


@pytest.mark.parametrize(
    ("precision", "error"), [("fp32", 1e-5), ("tf32", 5e-3), ("fp16", 5e-3), ("bf16", 4e-2), ("int8", 8e-2)]
)
def test_engines_of_format_1_open_whole(precision, error, device):
    recorded = np.load(FORMAT_1 / "recorded.npz")
    engine = tensorkiln.load(FORMAT_1 / f"{precision}.kiln", device=device)
    assert (engine.config.precision, engine.max_batch_size) == (precision, 4)

    def assert_gives(prefix):
        for name, actual in engine.run({"x": recorded["x"]}).items():
            expected = recorded[prefix + name]
            assert np.linalg.norm(actual - expected) <= error * np.linalg.norm(expected), name

    assert_gives("")
    engine.refit({"mean": recorded["new_mean"], "filters": recorded["filters"]})
    assert_gives("refitted_")


def recorded_in_0_2(name, kind):
    recorded, prefix = np.load(RELEASE_0_2 / "recorded.npz"), f"{name}/{kind}/"
    return {key.removeprefix(prefix): recorded[key] for key in recorded if key.startswith(prefix)}


@pytest.mark.parametrize(
    ("name", "error", "settings"),
    [
        ("quantised", 1e-5, {}),
        ("weights_int4", 0.015, {"weight_precision": "int4"}),
        ("weights_int8", 0.015, {"weight_precision": "int8"}),
        ("recurrent", 1e-5, {"state": {"hidden": "next"}}),
        ("attention", 1e-5, {}),
        ("random", 0.01, {"seed": 7}),
        ("boxes", 0, {}),
        ("padded", 1e-5, {"padding_mask": "mask"}),
    ],
)
def test_engines_of_release_0_2_open_whole(name, error, settings, device):
    engine = tensorkiln.load(RELEASE_0_2 / f"{name}.kiln", device=device)
    assert engine.metadata == {"name": name}
    assert {key: getattr(engine.config, key) for key in settings} == settings

    def assert_gives(kind):
        actual, expected = engine.run(recorded_in_0_2(name, "in"))["y"], recorded_in_0_2(name, kind)["y"]
        assert actual.shape == expected.shape
        assert np.linalg.norm(actual - expected) <= error * np.linalg.norm(expected)

    assert_gives("out")
    if weights := recorded_in_0_2(name, "weight"):
        engine.refit(weights)
        assert_gives("refitted")


@pytest.mark.parametrize(("name", "error", "products"), [("calibrated", 0.07, 2), ("quantised", 1e-3, 1)])
def test_fp8_engines_open_whole(name, error, products, device):
    engine, recorded = tensorkiln.load(FP8 / f"{name}.kiln", device=device), np.load(FP8 / "recorded.npz")
    assert sum(layer.op in ("Conv", "MatMul") and "fp8" in layer.precision for layer in engine.layers) == products
    for expected in (recorded[name], recorded[f"{name}/refitted"]):
        assert np.linalg.norm(engine.run([recorded["x"]])["y"] - expected) <= error * np.linalg.norm(expected)
        engine.refit({"dense": recorded["dense"]})


def test_an_engine_keeps_its_limit_on_faint_inputs(device):
    engine = tensorkiln.load(Path(__file__).parent / "format_1_faint" / "unbiased.kiln", device=device)
    np.testing.assert_array_equal(engine.run([np.ones((2, 8), np.float32)])["y"], np.full((2, 8), 4))
    with pytest.raises(ValueError, match="too small for FP16"):
        engine.run([np.full((2, 8), 1e-8, np.float32)])


def test_an_engine_that_counts_skipped_rows_opens_whole(device):
    folder = Path(__file__).parent / "format_1_skipped_rows"
    engine, recorded = tensorkiln.load(folder / "encoder.kiln", device=device), np.load(folder / "recorded.npz")
    pooled = engine.run({"ids": recorded["ids"], "mask": recorded["mask"]})["pooled"]
    np.testing.assert_allclose(pooled, recorded["pooled"], atol=5e-4)


def test_an_engine_keeps_its_selecting_mask_and_its_limit_on_faint_tokens(device):
    folder = Path(__file__).parent / "format_1_selects"
    engine, recorded = tensorkiln.load(folder / "attention.kiln", device=device), np.load(folder / "recorded.npz")
    x, seen = recorded["x"], recorded["seen"]
    np.testing.assert_allclose(engine.run([x, seen])["y"], recorded["y"], atol=5e-3)
    x[0, 3] *= 1e-8
    with pytest.raises(ValueError, match=r"vector 3 .* too small for FP16"):
        engine.run([x, seen])


def test_an_engine_of_release_0_2_keeps_a_state(device):
    engine = tensorkiln.load(RELEASE_0_2 / "attention.kiln", device=device)
    state, parts = engine.state(), np.split(recorded_in_0_2("attention", "in")["x"], [4, 5], axis=1)
    actual = np.concatenate([engine.run({"x": part}, state=state)["y"] for part in parts], 1)
    np.testing.assert_allclose(actual, recorded_in_0_2("attention", "out")["y"], atol=2e-5)
