"""Decoders as onnxruntime-genai and Optimum write them, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import assert_matches_on, normal, oracle, parse

import tensorkiln

HEADS, KEY_HEADS, DEPTH = 4, 2, 16
CACHES = f"float[batch, {KEY_HEADS}, past, depth] past_key, float[batch, {KEY_HEADS}, past, depth] past_value"
RESULTS = "(float[a, b, c] y, float[a, d, e, f] present_key, float[a, d, e, f] present_value)"
LENGTHS_FROM_MASK = """
    one = Constant<value = int64[1] {1}>()
    second = Constant<value_int = 1>()
    count = ReduceSum<keepdims = 0>(attention_mask, one)
    wide_last = Sub(count, one)
    last = Cast<to = 6>(wide_last)
    shape = Shape(attention_mask)
    wide_total = Gather(shape, second)
    total = Cast<to = 6>(wide_total)"""
FORMS = {
    "plain": {},
    "packed": {"packed": True, "scale": 0.5},
    "rotary": {"packed": True, "pairs": 8},
    "interleaved": {"pairs": 8, "rotary_interleaved": 1},
    "partly_rotary": {"pairs": 8, "depth": 32},
    "window": {"pairs": 8, "local_window_size": 3},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": True},
    "smooth": {"smooth_softmax": 1},
}


def with_cache_names(model):
    """The text syntax has no dots in names."""
    names = {f"past_{part}": f"past_key_values.0.{part}" for part in ("key", "value")}
    for value in model.graph.input:
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return model


def group_query(by_mask, packed=False, pairs=0, depth=DEPTH, sinks=False, **attributes):
    attributes |= {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": int(pairs > 0)}
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    lengths = "int64[batch, length] attention_mask" if by_mask else "int32[batch] last, int32 total"
    angles = np.arange(32)[:, None] * 0.8 ** np.arange(pairs)
    weights = {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))} if pairs else {}
    weights |= {"sinks": normal(HEADS)} if sinks else {}
    weights |= {} if packed else {"widths": np.int64([HEADS, KEY_HEADS, KEY_HEADS]) * depth}
    projected = 'x, "", ""' if packed else "q, k, v"
    optional = ", ".join(name if name in weights else '""' for name in ("cos", "sin", "ids", "bias", "sinks"))
    text = f"""model (float[batch, sequence, {(HEADS + 2 * KEY_HEADS) * depth}] x, {CACHES}, {lengths}) => {RESULTS} {{
        {LENGTHS_FROM_MASK if by_mask else ""}
        {"" if packed else "q, k, v = Split<axis = 2>(x, widths)"}
        y, present_key, present_value = com.microsoft.GroupQueryAttention<{listed}>(
            {projected}, past_key, past_value, last, total, {optional})
    }}"""
    return with_cache_names(parse(text, **weights))


def step(batch, sequence, past, depth=DEPTH):
    caches = [normal(batch, KEY_HEADS, past, depth, seed=seed) for seed in (1, 2)]
    return [normal(batch, sequence, (HEADS + 2 * KEY_HEADS) * depth), *caches]


def run_in_order(engine, *arrays):
    return list(engine.run(dict(zip([spec.name for spec in engine.inputs], arrays, strict=True))).values())


def oracle_in_order(model, *arrays):
    return oracle(model).run(None, dict(zip([value.name for value in model.graph.input], arrays, strict=True)))


@pytest.mark.parametrize("form", FORMS)
def test_group_query_attention_with_a_mask(device, form):
    depth = FORMS[form].get("depth", DEPTH)
    sizes = [(2, 5, 0), (2, 1, 6), (1, 3, 4)]
    feeds = [[*step(n, new, past, depth), np.ones((n, past + new), np.int64)] for n, new, past in sizes]
    engine = assert_matches_on(device, group_query(True, **FORMS[form]), *feeds, optimization_level=0)
    assert engine.inputs[1].shape[3] == depth


@pytest.mark.parametrize("form", ["plain", "window", "sinks"])
def test_group_query_attention_with_lengths_and_spare_room(device, form):
    model = group_query(False, **FORMS[form])
    engine = tensorkiln.build(model, device=device, optimization_level=0)
    for new, room, lengths in [(5, 0, [5, 3]), (1, 6, [7, 4]), (1, 9, [3, 6]), (3, 9, [7])]:
        feed = [*step(len(lengths), new, room), np.int32(lengths) - 1, np.array(max(lengths), np.int32)]
        (y, *caches), (wanted, *wanted_caches) = run_in_order(engine, *feed), oracle_in_order(model, *feed)
        for row, length in enumerate(lengths):
            np.testing.assert_allclose(y[row, :length], wanted[row, :length], atol=2e-5)
            for cache, wanted_cache in zip(caches, wanted_caches, strict=True):
                assert cache.shape == wanted_cache.shape
                np.testing.assert_allclose(cache[row, :, :length], wanted_cache[row, :, :length], atol=2e-5)


PADDED = {
    "right": (3, [[1, 1, 1, 1], [1, 1, 0, 0]]),
    "left": (3, [[1, 1, 1, 1], [0, 0, 1, 1]]),
    "appended": (3, [[1, 1, 1, 1], [1, 0, 0, 1]]),
    "static": (8, [[1] * 4 + [0] * 5]),
    "spare_room": (8, [[1] * 4]),
}


@pytest.mark.parametrize("case", PADDED)
def test_a_padded_cache_is_refused_with_a_remedy_that_gives_onnx_runtimes_answer(device, case):
    model, (past, mask) = group_query(True, **FORMS["window"]), PADDED[case]
    feed = [*step(len(mask), 1, past), np.int64(mask)]
    with pytest.raises(tensorkiln.Error, match=r"(all ones|no spare room)\. .* set to cache_appending") as refusal:
        run_in_order(tensorkiln.build(model, device=device, optimization_level=0), *feed)
    assert "out of range" not in str(refusal.value)
    engine = tensorkiln.build(model, device=device, optimization_level=0, disable_passes=["cache_appending"])
    (y, *caches), (wanted, *wanted_caches) = run_in_order(engine, *feed), oracle_in_order(model, *feed)
    np.testing.assert_allclose(y, wanted, atol=2e-5)
    for row, length in enumerate(np.sum(mask, 1)):
        for cache, wanted_cache in zip(caches, wanted_caches, strict=True):
            np.testing.assert_allclose(cache[row, :, :length], wanted_cache[row, :, :length], atol=2e-5)


@pytest.mark.parametrize("mask", [[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
def test_a_first_prompt_may_be_padded(device, mask):
    model, feed = group_query(True, **FORMS["rotary"]), [*step(2, 5, 0), np.int64([[1] * 5, mask])]
    y = run_in_order(tensorkiln.build(model, device=device, optimization_level=0), *feed)[0]
    np.testing.assert_allclose(y[:, :3], oracle_in_order(model, *feed)[0][:, :3], atol=2e-5)


def test_made_up_inputs_fill_the_mask(kiln, tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(group_query(True).SerializeToString())
    tensorkiln.build(model, device="cpu", optimization_level=0).save(engine := tmp_path / "engine")
    kiln("bench", engine, "--iterations", 1)
    kiln("check", engine, "--against", model)


def test_a_past_of_a_fixed_length_may_have_spare_room(device):
    model, feed = group_query(True), [*step(1, 1, 8), np.int64([[1, 1, 1]])]
    pasts = [tensorkiln.Input(shape=feed[1].shape, name=f"past_key_values.0.{part}") for part in ("key", "value")]
    y = run_in_order(tensorkiln.build(model, device=device, inputs=pasts, optimization_level=0), *feed)[0]
    np.testing.assert_allclose(y, oracle_in_order(model, *feed)[0], atol=2e-5)


@pytest.mark.parametrize(("precision", "error"), [("fp32", 2e-5), ("fp16", 5e-3)])
def test_heads_share_a_long_cache_that_a_state_holds(device, precision, error):
    model, x = group_query(True, packed=True), step(2, 1200, 0)[0]
    pairs = {f"past_key_values.0.{part}": f"present_{part}" for part in ("key", "value")}
    engine = tensorkiln.build(model, device=device, precision=precision, state=pairs, optimization_level=0)
    state, results = engine.state(), []
    for part in np.split(x, [21, 22, 1195, 1196, 1199], axis=1):
        mask = np.ones((2, state.length + part.shape[1]), np.int64)
        results.append(engine.run({"x": part, "attention_mask": mask}, state=state)["y"])
    wanted = oracle_in_order(model, x, *step(2, 1, 0)[1:], mask)[0]
    np.testing.assert_allclose(np.concatenate(results, 1), wanted, atol=error)


def test_attention_reads_the_cache_in_place(tmp_path):
    tensorkiln.build(group_query(True, **FORMS["rotary"]), device="cpu", dump_ir=tmp_path)
    lines = max(tmp_path.glob("[0-9]*")).read_text().splitlines()
    nodes = {line.partition(":")[0]: line.partition(" = ")[2].partition("  #")[0] for line in lines}

    def operands(node):
        return [nodes[name] for name in node.rpartition("(")[2].rstrip(")").split(", ")]

    (attention,) = (node for node in nodes.values() if node.startswith("Attention"))
    assert "causal=true" in attention
    for view in operands(attention)[1:3]:
        (present,) = operands(view)
        assert [node[:5] for node in (view, present, operands(present)[0])] == ["Trans", "Conca", "Input"]


def test_attention_with_a_past_and_a_softcap(device):
    text = f"""model (float[batch, sequence, 128] x, {CACHES.replace("depth", "16")}) => {RESULTS} {{
        q, k, v = Split<axis = 2>(x, widths)
        y, present_key, present_value = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1, softcap = 1.5>(
            q, k, v, "", past_key, past_value)
    }}"""
    model = parse(text, opset=23, widths=np.int64([64, 32, 32]))
    assert_matches_on(device, model, step(2, 3, 4), step(1, 1, 7), optimization_level=0)


def test_caches_that_meet_only_a_cut_mask_have_one_length():
    """Optimum's layers each cut the mask to their own keys, which alone would let their pasts differ."""
    model = parse(
        """model (float[batch, 1, total] mask, float[batch, 1, past] past_key, float[batch, 1, past] past_value)
            => (float[batch, 1, past] first, float[batch, 1, past] second) {
        first_end = Shape<start = 2>(past_key)
        cut = Slice(mask, zero, first_end, two)
        first = Add(past_key, cut)
        second_end = Shape<start = 2>(past_value)
        cut_again = Slice(cut, zero, second_end, two)
        sum = Add(past_value, cut_again)
        like = Shape(past_value)
        second = Reshape(sum, like)
    }""",
        zero=np.int64([0]),
        two=np.int64([2]),
    )
    engine = tensorkiln.build(with_cache_names(model), device="cpu")
    assert engine.inputs[1].shape == engine.inputs[2].shape
