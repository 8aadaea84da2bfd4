"""Optimum's merged decoders: an If on `use_cache_branch` between a model with a past and one without."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from tiny_decoders import POSITIONS, Oracle, decoder, step_inputs

import tensorkiln

PROMPT = [3, 1, 4, 1, 5, 9, 2]


def merged(start="masked", first_seed=0, causal=True):
    """With another `first_seed` the branches have different weights, which shows which one ran."""
    later, first = (onnx.load_from_string(decoder(start, seed=seed)) for seed in (0, first_seed))
    for node in first.graph.node:
        if node.op_type == "Concat":
            node.CopyFrom(helper.make_node("Identity", node.input[1:], node.output))
        elif node.output == ["past_list"]:
            node.CopyFrom(helper.make_node("Constant", [], node.output, value_ints=[0]))
    for node in later.graph.node:
        if node.output == ["earlier"] and not causal:
            node.input[0] = "zero"
    shared = [] if first_seed else list(later.graph.initializer)
    branches = {
        name: helper.make_graph(
            model.graph.node, name, [], model.graph.output, [] if shared else model.graph.initializer
        )
        for name, model in (("then_branch", later), ("else_branch", first))
    }
    choice = helper.make_node("If", ["use_cache_branch"], [each.name for each in later.graph.output], **branches)
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    graph = helper.make_graph([choice], "merged", [*later.graph.input, flag], later.graph.output, shared)
    return helper.make_model(graph, ir_version=10, opset_imports=later.opset_import).SerializeToString()


def feeds(engine, tokens, past):
    return step_inputs([each.name for each in engine.inputs], tokens, past) | {"use_cache_branch": np.array([past > 0])}


@pytest.mark.parametrize("start", ["masked", "counted", "sliced"])
def test_greedy_tokens_past_a_doubling_of_the_cache(start, device, tmp_path):
    tensorkiln.build(merged(start), device=device, optimization_level=0).save(tmp_path / "merged.kiln")
    engine, oracle = tensorkiln.load(tmp_path / "merged.kiln"), Oracle(decoder(start))
    prompts = [PROMPT * 36, [6]]
    expected = [oracle.greedy(each, 8) for each in prompts]
    assert np.transpose(list(engine.generate(prompts, max_new_tokens=8))).tolist() == expected


@pytest.mark.parametrize("start", ["masked", "counted", "sliced"])
def test_both_branches_write_the_cache_in_place(start, device, tmp_path):
    tensorkiln.build(merged(start), device=device, optimization_level=0, dump_ir=str(tmp_path))
    steps = next(tmp_path.glob("device-*-steps.txt")).read_text()
    assert "Concat" not in steps and "cached=true" in steps


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("fp16", 5e-2)])
def test_the_flag_chooses_with_a_state_and_without(precision, limit, device):
    model = merged(first_seed=1)
    engine = tensorkiln.build(model, device=device, precision=precision, optimization_level=0)
    session, state = onnxruntime.InferenceSession(model), engine.state(max_length=9)
    names = [each.name for each in session.get_outputs()]
    # Optimum feeds a past of one position to the branch that ignores it.
    caches = dict.fromkeys(engine.state_pairs, np.ones((1, 2, 1, 16), np.float32))
    for tokens, past in ((PROMPT, 0), ([6], 7), ([5], 8), ([2, 7], 0), ([1, 8], 2)):
        given = feeds(engine, tokens, past)
        expected, plain = dict(zip(names, session.run(names, given | caches), strict=True)), engine.run(given | caches)
        for name in names:
            np.testing.assert_allclose(plain[name], expected[name], atol=limit, strict=True)
        np.testing.assert_allclose(engine.run(given, state=state)["logits"], expected["logits"], atol=limit)
        assert state.length == past + len(tokens)
        caches = {name: expected[present] for name, present in engine.state_pairs.items()}


def test_a_refused_run_leaves_the_state_as_it_was(device):
    engine = tensorkiln.build(merged(), device=device, optimization_level=0)
    state, expected = engine.state(max_length=8), Oracle(decoder()).greedy(PROMPT, 2)
    engine.run(feeds(engine, PROMPT, 0), state=state)
    for tokens, past in (([1, 2], 7), ([1] * 9, 0)):
        with pytest.raises(tensorkiln.InvalidError, match="max_length"):
            engine.run(feeds(engine, tokens, past), state=state)
    with pytest.raises(tensorkiln.InvalidError):
        engine.run(feeds(engine, [1, 2], 0) | {"position_ids": np.array([[0, POSITIONS]])}, state=state)
    assert list(engine.generate(expected[:1], max_new_tokens=1, state=state)) == expected[1:]


def test_a_text_continues_where_the_branch_with_a_past_has_no_causal_mask(device):
    engine = tensorkiln.build(merged(causal=False), device=device, optimization_level=0)
    state, text = engine.state(), PROMPT * 3
    list(engine.generate(text[:2], max_new_tokens=1, state=state))
    assert list(engine.generate(text[2:], max_new_tokens=12, state=state)) == Oracle(decoder()).greedy(text, 12)


@pytest.mark.parametrize("settings", [{}, {"precision": "fp16"}, {"weight_precision": "int8"}], ids=str)
def test_the_branches_store_their_weights_once_and_take_a_refit(settings):
    def data_bytes(engine):
        return int.from_bytes(engine.serialize()[24:32], "little")

    engine, plain = (tensorkiln.build(model, device="cpu", **settings) for model in (merged(), decoder()))
    assert data_bytes(engine) < 1.05 * data_bytes(plain)
    weights = {each.name: np.random.default_rng(i).normal(size=each.shape) / 3 for i, each in enumerate(engine.weights)}
    for each in (engine, plain):
        each.refit(weights)
    assert list(engine.generate(PROMPT, max_new_tokens=9)) == list(plain.generate(PROMPT, max_new_tokens=9))


def test_an_export_holds_the_weights_of_both_branches_once(tmp_path):
    def weights_in(graph):
        inner = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
        return sum(len(each.raw_data) for each in graph.initializer if each.data_type == 1) + sum(
            map(weights_in, inner)
        )

    engine, plain = (tensorkiln.build(model, device="cpu") for model in (merged(), decoder()))
    engine.export_onnx(tmp_path / "merged.onnx")
    plain.export_onnx(tmp_path / "plain.onnx")
    onnx.checker.check_model(tmp_path / "merged.onnx")
    held, least = (weights_in(onnx.load(tmp_path / name).graph) for name in ("merged.onnx", "plain.onnx"))
    assert held < 1.1 * least
    feed = feeds(engine, PROMPT, 0) | dict.fromkeys(engine.state_pairs, np.ones((1, 2, 1, 16), np.float32))
    exported, original = (
        onnxruntime.InferenceSession(model).run(["logits"], feed)[0] for model in (tmp_path / "merged.onnx", merged())
    )
    np.testing.assert_allclose(exported, original, atol=1e-4)
