import shutil

import numpy as np
import pytest
from recorded_exports import assert_matches, exports, names_in, recorded

import tensorkiln
from tensorkiln import Input

EXPORTS = exports("tensorflow")
KERAS = ["keras_cnn", "keras_decoder", "keras_transformer", "keras_recurrent", "frozen_recurrent", "module"]
INFERENCE = {"outputs": ["logits"], "constants": {"is_training": False}}


def ops_of(engine):
    return [layer.op for layer in engine.layers]


@pytest.mark.parametrize("fixed", [False, True], ids=["open", "fixed"])
@pytest.mark.parametrize("name", names_in("tensorflow", "ops") + KERAS)
def test_matches_tensorflow(name, fixed, device):
    inputs, expected = recorded(EXPORTS / name)
    shapes = [Input(key, shape=value.shape) for key, value in inputs.items()] if fixed else None
    outputs = list(expected) if name.startswith("ops/") else None
    engine = tensorkiln.build(
        EXPORTS / name / "model", device=device, inputs=shapes, outputs=outputs, optimization_level=0
    )
    assert_matches(engine.run(inputs), expected, 2e-5)


def test_a_write_in_a_branch_that_is_never_taken_does_not_count():
    engine = tensorkiln.build(EXPORTS / "module/model", signature="count_if", constants={"learns": False})
    assert engine.run({"x": np.float32(5)})["y"] == 5


def test_a_resize_refuses_an_image_of_another_rank():
    with pytest.raises(ValueError, match="the image"):
        tensorkiln.build(EXPORTS / "ops/any_rank/model", inputs=[Input("x", shape=(1, 2, 2, 1, 1, 1, 1, 1))])


def test_space_to_batch_becomes_dilation():
    engine = tensorkiln.build(EXPORTS / "ops/dilated/model")
    assert [op for op in ops_of(engine) if op != "Reshape"] == ["Conv"] * 3
    assert len(engine.segments) == 1


def test_dropout_with_a_pinned_keep_prob_goes():
    engine = tensorkiln.build(EXPORTS / "ops/dropouts/model", outputs=["y1"], constants={"keep_prob": 1})
    assert ops_of(engine) == ["MatMul"]


def test_a_keras_image_model_is_only_fused_layers():
    engine = tensorkiln.build(EXPORTS / "keras_cnn/model")
    assert ops_of(engine) == ["Conv", "Pool", "Conv", "Conv", "Reduce", "MatMul"]
    assert engine.inputs[0].format == "nhwc"


def test_a_keras_transformer_has_whole_attention_and_norms():
    ops = ops_of(tensorkiln.build(EXPORTS / "keras_transformer/model", device="cpu"))
    assert (ops.count("Attention"), ops.count("Norm"), ops.count("Softmax")) == (1, 3, 0)


def test_both_of_keras_2s_layer_norms_are_whole():
    assert ops_of(tensorkiln.build(EXPORTS / "ops/keras2_layer_norms/model", outputs=["y0"])) == ["Norm", "Norm"]


@pytest.mark.parametrize(
    ("folder", "model", "settings", "weight"),
    [
        ("keras_cnn", "model", {}, "stem/kernel"),
        ("keras_transformer", "model", {}, "embedding/embeddings"),
        ("scenarios/two_towers", "model", {}, "Const"),
        ("version1", "checkpoint", INFERENCE, "conv/kernel"),
    ],
)
def test_refits_by_name_and_from_the_model(folder, model, settings, weight):
    inputs, expected = recorded(EXPORTS / folder)
    engine = tensorkiln.build(EXPORTS / folder / model, optimization_level=0, **settings)
    assert weight in [spec.name for spec in engine.weights]
    engine.refit({spec.name: np.full(spec.shape, 0.5, spec.dtype) for spec in engine.weights})
    assert not any(np.allclose(result, expected[name], atol=0.01) for name, result in engine.run(inputs).items())
    engine.refit(EXPORTS / folder / model)
    assert_matches(engine.run(inputs), expected, 2e-5)


def test_a_signature_is_fed_by_its_sorted_keys():
    engine = tensorkiln.build(EXPORTS / "module/model/saved_model.pb")
    inputs, _ = recorded(EXPORTS / "module")
    assert [spec.name for spec in engine.inputs + engine.outputs] == ["ids", "x", "indices", "values"]
    with pytest.raises(ValueError, match="name"):
        engine.run([inputs["ids"], inputs["x"]])


def test_unsupported_ops_are_listed_together_and_can_be_cut_off():
    model = EXPORTS / "module/model"
    inputs, expected = recorded(EXPORTS / "module", "dense")
    with pytest.raises(ValueError, match=r"(?s)(?=.*AsString)(?=.*StringStrip.*2)(?=.*StringToNumber)"):
        tensorkiln.build(model, signature="parse")
    engine = tensorkiln.build(model, signature="parse", inputs=[Input("numbers", shape=(3, 4))], outputs=["y"])
    assert_matches(engine.run({"numbers:0": inputs["x"]}), expected)


def test_a_tensor_inside_a_function_can_be_an_output():
    inputs, expected = recorded(EXPORTS / "module", "dense")
    engine = tensorkiln.build(EXPORTS / "module/model", outputs=["hidden"])
    assert_matches(engine.run(inputs), {"hidden:0": expected["y"] - np.float32([1, 2, 3])})


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("module/model", {"signature": "count"}, "changes the variable 'calls'"),
        ("module/model", {"signature": "count_if"}, r"\(If\) changes the variable 'calls'"),
        ("module/model", {"signature": "count_in_case"}, r"\(Case\) changes the variable 'calls'"),
        ("module/model", {"signature": "count_in_loop"}, r"\(While\) changes the variable 'calls'"),
        (
            "module/model",
            {"signature": "other"},
            "one of: count, count_if, count_in_case, count_in_loop, parse, serving_default",
        ),
        ("module/model", {"outputs": ["value"]}, "no tensor 'value'; its signature has: indices, values"),
        ("module/model/variables/variables", {}, "no .meta file"),
        ("version1/saved_model", {"tags": ["train"]}, r"one of: \{serve\}, \{gpu, serve\}"),
        ("version1/checkpoint", {}, "training graph.*name them in 'outputs'"),
        ("version1/checkpoint", {"outputs": ["logits"]}, "from is_training:0; pin it with 'constants'"),
        ("version1/checkpoint", {"outputs": ["logit"]}, "Did you mean 'logits'"),
        ("version1/checkpoint", INFERENCE | {"constants": {"is_training": True}}, "RandomUniform"),
        ("ops/dropouts/model", {"constants": {"keep_prob": 0.5}}, "RandomUniform"),
        ("ops/dilated/model", {"signature": "serve"}, "no signatures"),
    ],
)
def test_refusals_name_the_cause(model, settings, message):
    with pytest.raises(ValueError, match=message):
        tensorkiln.build(EXPORTS / model, **settings)


@pytest.mark.parametrize("part", ["", "/model.ckpt-7", *(f"/model.ckpt-7.{end}" for end in ("meta", "index"))])
def test_a_checkpoint_builds_by_any_name_without_its_dead_branch(part):
    inputs, expected = recorded(EXPORTS / "version1")
    engine = tensorkiln.build(f"{EXPORTS}/version1/checkpoint{part}", **INFERENCE)
    assert [spec.name for spec in engine.inputs] == ["x0:0"]
    assert_matches(engine.run(inputs), expected)


def test_tags_choose_the_graph():
    inputs, expected = recorded(EXPORTS / "version1")
    model, x = EXPORTS / "version1/saved_model", inputs["x0:0"]
    assert_matches(tensorkiln.build(model, constants={"training": False}).run([x]), {"logits": expected["logits:0"]})
    assert_matches(tensorkiln.build(model, tags=["gpu", "serve"]).run([x]), {"y": -x})


def test_a_cut_takes_the_type_of_the_inner_tensor():
    model = EXPORTS / "version1/checkpoint"
    inputs, expected = recorded(EXPORTS / "version1")
    head = tensorkiln.build(model, outputs=["conv:0"])
    tail = tensorkiln.build(model, inputs=[Input("conv")], **INFERENCE)
    assert [(spec.name, spec.shape[1:]) for spec in tail.inputs] == [("conv:0", (6, 6, 4))]
    assert_matches(tail.run(head.run(inputs)), expected)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("variables/variables.index", lambda data: data[:-9], "cut short"),
        ("variables/variables.index", lambda data: b"\7" + data[1:], "checksum"),
        ("variables/variables.data-00000-of-00001", lambda data: b"\7" + data[1:], "checksum"),
        ("variables/variables.data-00000-of-00001", lambda data: data[:20], "of the checkpoint"),
        ("variables/variables.index", None, "variable has no value"),
        ("saved_model.pb", lambda data: data[: len(data) // 2], "damaged|cut short"),
    ],
)
def test_a_damaged_saved_model_is_refused(file, damage, message, tmp_path):
    model = shutil.copytree(EXPORTS / "module/model", tmp_path / "my mödel")
    if damage:
        (model / file).write_bytes(damage((model / file).read_bytes()))
    else:
        (model / file).unlink()
    with pytest.raises(ValueError, match=message):
        tensorkiln.build(model)


def test_a_shard_cannot_lie_outside_its_folder(tmp_path):
    model = shutil.copytree(EXPORTS / "module/model", tmp_path / "model")
    shard = model / "variables/variables.data-00000-of-00001"
    shard.symlink_to(shard.rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="outside"):
        tensorkiln.build(model)
