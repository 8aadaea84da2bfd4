"""A model's own key-value pairs stay with its engine."""

import numpy as np
import onnx
import pytest

import tensorkiln

PAIRS = {"names": "{0: 'chat', 1: '猫'}", "characters": "字\n" * 500, "empty": ""}


@pytest.fixture(scope="module")
def model(lenet):
    model = onnx.load(lenet / "lenet5.onnx")
    onnx.helper.set_model_props(model, PAIRS)
    return model


def test_it_survives_saving_and_refitting(model, lenet, lenet_engine):
    engine = tensorkiln.load(tensorkiln.build(model, optimization_level=0).serialize())
    engine.refit(lenet / "lenet5.onnx")
    assert engine.metadata == PAIRS
    assert tensorkiln.load(lenet_engine).metadata == {}


def test_it_survives_live_calibration(model, images):
    engine = tensorkiln.build(model, precision="int8", calibration="live", optimization_level=0)
    engine.run([images[:64]])
    engine.finish_calibration()
    assert engine.metadata == PAIRS


def test_inspect_shows_it(model, kiln, tmp_path):
    tensorkiln.build(model, optimization_level=0).save(tmp_path / "model.kiln")
    text = kiln("inspect", tmp_path / "model.kiln").stdout
    assert f"names: {PAIRS['names']}" in text and "(2000 bytes in all)" in text
    assert kiln.json("inspect", tmp_path / "model.kiln")["metadata"] == PAIRS


def test_params_stand_in_for_an_onnx_models_initializers(text_model):
    path = text_model("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.ones(2, np.float32))
    engine = tensorkiln.build(path, params={"w": np.float32([2, 3])})
    assert engine.run([np.float32([1, 1])])["y"].tolist() == [2, 3]
    with pytest.raises(tensorkiln.InvalidError, match=r"`params` gives float32\[3\]"):
        tensorkiln.build(path, params={"w": np.ones(3, np.float32)})
    with pytest.raises(tensorkiln.InvalidError, match="'v', which is no initializer"):
        tensorkiln.build(path, params={"v": np.ones(2, np.float32)})


def test_an_export_keeps_it(model, tmp_path):
    tensorkiln.build(model, optimization_level=0).export_onnx(tmp_path / "exported.onnx")
    assert {entry.key: entry.value for entry in onnx.load(tmp_path / "exported.onnx").metadata_props} == PAIRS
