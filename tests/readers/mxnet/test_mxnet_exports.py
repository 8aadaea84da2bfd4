"""Models that MXNet 1.9.1 wrote, against its recorded answers."""

import json
import shutil

import numpy as np
import pytest
from recorded_exports import assert_matches, exports, names_in, recorded

import tensorkiln
from tensorkiln import Input

EXPORTS = exports("mxnet")


@pytest.fixture
def resnet(tmp_path):
    return shutil.copytree(EXPORTS / "resnet_v2", tmp_path / "resnet")


def assert_answers(engine, folder):
    inputs, expected = recorded(folder)
    results = engine.run(inputs)
    assert list(results) == list(expected)
    assert_matches(results, expected, 2e-5)


def scale_last_array(params, floats):
    """Doubles the last floats of a .params file's last array, which its names follow."""
    data = bytearray(params.read_bytes())
    end = min(data.index(role) for role in (b"arg:", b"aux:")) - 16
    data[end - 4 * floats : end] = (2 * np.frombuffer(data[end - 4 * floats : end], np.float32)).tobytes()
    params.write_bytes(data)


@pytest.mark.parametrize("fixed", [False, True], ids=["open", "fixed"])
@pytest.mark.parametrize("name", [*names_in("mxnet", "ops"), "tagger"])
def test_matches_mxnet(name, fixed, device):
    inputs, _ = recorded(EXPORTS / name)
    # The first axis of gather_nd's indices decides a rank.
    stay = {"x3"} if name == "ops/indexing" else set()
    shapes = [Input(key, shape=x.shape if fixed or key in stay else (-1, *x.shape[1:])) for key, x in inputs.items()]
    assert_answers(tensorkiln.build(EXPORTS / name, device=device, inputs=shapes, optimization_level=0), EXPORTS / name)


@pytest.mark.parametrize("path", ["", "model", "model-symbol.json", "model-0000.params"])
def test_a_model_is_named_by_its_folder_its_prefix_or_either_file(resnet, path):
    engine = tensorkiln.build(resnet / path, optimization_level=0)
    assert (engine.inputs[0].shape[1], engine.inputs[0].format) == (3, "nchw")
    assert_answers(engine, resnet)


def test_a_label_is_not_an_input():
    assert [spec.name for spec in tensorkiln.build(EXPORTS / "lenet5", optimization_level=0).inputs] == ["data"]


def test_several_epochs_need_params(resnet):
    scale_last_array(shutil.copy(resnet / "model-0000.params", resnet / "model-0007.params"), 10)
    with pytest.raises(ValueError, match=r"model-0000.params, model-0007.params.*'params'"):
        tensorkiln.build(resnet / "model")
    assert_answers(tensorkiln.build(resnet / "model", params=resnet / "model-0000.params"), resnet)


def test_refit_takes_a_bare_params_file(resnet, tmp_path):
    engine = tensorkiln.build(resnet, optimization_level=0)
    later = shutil.move(resnet / "model-0000.params", tmp_path / "later.params")
    scale_last_array(later, 10)
    inputs, before = recorded(resnet)
    engine.refit(later)
    rebuilt = tensorkiln.build(resnet, params=later, optimization_level=0).run(inputs)
    assert_matches(engine.run(inputs), rebuilt)
    assert all(np.abs(rebuilt[name] - before[name]).max() > 0.01 for name in before)


def test_inner_tensors_cut_the_graph():
    inputs, expected = recorded(EXPORTS / "lenet5")
    features = tensorkiln.build(EXPORTS / "lenet5", outputs=["pooling1_output"]).run(inputs)
    head = tensorkiln.build(EXPORTS / "lenet5", inputs=[Input("pooling1_output", shape=(-1, 16, 5, 5))])
    assert_matches(head.run(features), expected)


def test_unsupported_ops_are_listed_together(resnet):
    path = resnet / "model-symbol.json"
    symbol = json.loads(path.read_text())
    for node in symbol["nodes"]:
        node["op"] = {"Pooling": "Custom", "FullyConnected": "Correlation"}.get(node["op"], node["op"])
    path.write_text(json.dumps(symbol))
    with pytest.raises(ValueError, match=r"(?s)Custom \(2 nodes, such as 'resnet_pool0_fwd'.*Correlation \(1 node"):
        tensorkiln.build(resnet)


def test_each_file_alone_names_the_other(resnet, tmp_path):
    params = shutil.move(resnet / "model-0000.params", tmp_path / "alone-0000.params")
    with pytest.raises(ValueError, match=r"no \.params file"):
        tensorkiln.build(resnet)
    with pytest.raises(ValueError, match=r"alone-symbol\.json"):
        tensorkiln.build(params)


@pytest.mark.parametrize("name", ["model-symbol.json", "model-0000.params"])
@pytest.mark.parametrize("share", [0.1, 0.6, 0.999])
def test_a_file_cut_short_is_refused(resnet, name, share):
    data = (resnet / name).read_bytes()
    (resnet / name).write_bytes(data[: int(len(data) * share)])
    with pytest.raises(ValueError, match="cut short"):
        tensorkiln.build(resnet / name)
