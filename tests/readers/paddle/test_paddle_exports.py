"""PIR programs that Paddle 3 wrote and legacy ones from Paddle 2, against their recorded answers."""

import shutil

import numpy as np
import pytest
from recorded_exports import assert_matches, exports, names_in, recorded

import tensorkiln
from tensorkiln import Input

PROGRAMS = {"paddle": "model.json", "paddle2": "model.pdmodel"}
pytestmark = pytest.mark.parametrize("kind", PROGRAMS)


@pytest.fixture
def resnet(kind, tmp_path):
    return shutil.copytree(exports(kind) / "resnet", tmp_path / "resnet")


def assert_answers(engine, folder):
    inputs, expected = recorded(folder)
    results = engine.run(inputs)
    assert list(results) == list(expected)
    assert_matches(results, expected, 2e-5)


@pytest.mark.parametrize("fixed", [False, True], ids=["open", "fixed"])
@pytest.mark.parametrize("name", [*names_in("paddle", "ops"), "encoder", "recurrent", "decoder"])
def test_matches_paddle(kind, name, fixed, device):
    folder = exports(kind) / name
    shapes = [Input(key, shape=x.shape) for key, x in recorded(folder)[0].items()] if fixed else None
    assert_answers(tensorkiln.build(folder, device=device, inputs=shapes, optimization_level=0), folder)


def test_an_encoder_has_whole_attention_and_norms(kind):
    ops = [layer.op for layer in tensorkiln.build(exports(kind) / "encoder", device="cpu", optimization_level=0).layers]
    assert (ops.count("Attention"), ops.count("Norm"), ops.count("Softmax")) == (1, 3, 0)


def test_a_model_is_named_by_its_folder_its_prefix_or_either_file(kind, resnet):
    for path in ["", "model", PROGRAMS[kind], "model.pdiparams"]:
        engine = tensorkiln.build(resnet / path, optimization_level=0)
        assert engine.inputs[0].format == "nchw"
        assert_answers(engine, resnet)


def test_the_oldest_file_names_are_found(kind, resnet):
    if kind == "paddle":
        pytest.skip("only legacy programs have these names")
    (resnet / "model.pdmodel").rename(resnet / "__model__")
    (resnet / "model.pdiparams").rename(resnet / "__params__")
    assert_answers(tensorkiln.build(resnet, optimization_level=0), resnet)


def test_a_saved_engine_refits_from_a_bare_parameter_file(resnet, tmp_path):
    tensorkiln.build(resnet, optimization_level=0).save(tmp_path / "engine")
    data = (resnet / "model.pdiparams").read_bytes()
    later = tmp_path / "later.pdiparams"
    later.write_bytes(data[:-40] + (np.frombuffer(data[-40:], np.float32) + 1).tobytes())
    inputs, before = recorded(resnet)
    engine = tensorkiln.load(tmp_path / "engine")
    engine.refit(later)
    rebuilt = tensorkiln.build(resnet, params=later, optimization_level=0).run(inputs)
    assert_matches(engine.run(inputs), rebuilt)
    assert all(np.abs(rebuilt[name] - before[name]).max() > 0.01 for name in before)


def test_another_models_parameters_are_refused(kind, resnet):
    with pytest.raises(ValueError, match=r"another model|not of one model"):
        tensorkiln.build(resnet, params=exports(kind) / "encoder/model.pdiparams")


def test_each_file_alone_names_the_other(resnet, tmp_path):
    params = shutil.move(resnet / "model.pdiparams", tmp_path / "alone.pdiparams")
    with pytest.raises(ValueError, match=r"no \.pdiparams file"):
        tensorkiln.build(resnet)
    with pytest.raises(ValueError, match=r"no \.json or \.pdmodel program"):
        tensorkiln.build(params)


def test_unsupported_ops_are_listed_together(kind, resnet):
    program = resnet / PROGRAMS[kind]
    program.write_bytes(program.read_bytes().replace(b"pool2d", b"pool9d").replace(b"relu", b"ulre"))
    with pytest.raises(ValueError, match=r"(?s)ulre \(7 nodes, such as.*pool9d \(2 nodes"):
        tensorkiln.build(resnet)


@pytest.mark.parametrize("share", [0.1, 0.6, 0.99])
def test_a_file_cut_short_is_refused(kind, resnet, share):
    for path in (resnet / "model.pdiparams", resnet / PROGRAMS[kind]):
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
        with pytest.raises(ValueError, match=r"cut short|truncated"):
            tensorkiln.build(path)


def test_quotients_of_sizes_need_no_look_at_data(kind):
    assert len(tensorkiln.build(exports(kind) / "ops/divided_sizes", device="cpu").segments) == 1
