"""Decoders that break an assumption of `generate`, against ONNX Runtime driven step by step."""

import numpy as np
import pytest
from onnx_models import normal, oracle, parse

import tensorkiln

DECODER = """g (int64[b, s] input_ids, int64[b, s] position_ids, int64[b, t] attention_mask,
        float[b, p, 16] past_k, float[b, p, 16] past_v {inputs})
    => (float[] logits, float[] present_k, float[] present_v {outputs}) {{
    words = Gather(vocabulary, input_ids)  places = Gather(table, position_ids)  e = Add(words, places)  {mixing}
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    keys = Concat<axis = 1>(past_k, k)  values = Concat<axis = 1>(past_v, v)
    present_k = Slice(keys, oldest, end, axis1)  present_v = Slice(values, oldest, end, axis1)
    before = Shape<start = 1, end = 2>(past_k)  after = Shape<start = 1, end = 2>(keys)
    first = Squeeze(before)  last = Squeeze(after)  at_key = Range(zero, last, one)  new = Range(first, last, one)
    at_query = Unsqueeze(new, axis1)  visible = {visible}
    is_real = Cast<to = 9>(attention_mask)  by_key = Unsqueeze(is_real, axis1)  seen = And(visible, by_key)
    turned = Transpose<perm = [0, 2, 1]>(keys)  raw = MatMul(q, turned)  scores = Where(seen, raw, lowest)
    weights = Softmax(scores)  a = MatMul(weights, values)  y = Add(a, x)  {summary}  logits = MatMul(z, head)
}}"""
PLAIN = {
    "inputs": "",
    "outputs": "",
    "mixing": "x = Identity(e)",
    "visible": "LessOrEqual(at_key, at_query)",
    "summary": "z = Identity(y)",
}
SHORT_CONVOLUTION = {
    "inputs": ", float[b, 1, 16] past_conv",
    "outputs": ", float[] present_conv",
    "mixing": """joined = Concat<axis = 1>(past_conv, e)  present_conv = Slice(joined, minus1, end, axis1)
    earlier = Slice(joined, axis0, minus1, axis1)  x = Add(e, earlier)""",
}
SHARED_MEMORY = {
    "inputs": ", float[rows, 16] memory",
    "summary": "total = ReduceSum<keepdims = 0>(memory, axis0)  z = Add(y, total)",
}
NOT_CAUSAL = {
    "visible": "GreaterOrEqual(at_key, zero)",
    "mixing": "mean = ReduceMean(e, axis1)  x = Add(e, mean)",
}
PROMPTS = [[1, 2, 3, 4, 5], [7, 8], [9]]


def decoder(window=None, **form):
    return parse(
        DECODER.format(**PLAIN | form),
        **{name: normal(16, 16, seed=i) / 3 for i, name in enumerate(["wq", "wk", "wv"])},
        vocabulary=normal(50, 16, seed=3),
        table=normal(1100, 16, seed=4),
        head=normal(16, 50, seed=5),
        oldest=[-window if window else 0],
        end=[2**63 - 1],
        axis0=[0],
        axis1=[1],
        minus1=[-1],
        zero=np.int64(0),
        one=np.int64(1),
        lowest=np.float32(-1e9),
    )


def greedy(model, prompt, count, **given):
    session, made, unread = oracle(model), [], prompt
    pasts = [port.name for port in session.get_inputs() if port.name.startswith("past_")]
    state = {name: np.zeros((1, int(name == "past_conv"), 16), np.float32) for name in pasts}
    for _ in range(count):
        feed = {
            "input_ids": np.int64([unread]),
            "position_ids": np.arange(len(prompt) + len(made))[None, -len(unread) :],
            "attention_mask": np.ones((1, state["past_k"].shape[1] + len(unread)), np.int64),
        }
        logits, *presents = session.run(None, feed | state | given)
        state, unread = dict(zip(pasts, presents, strict=True)), [int(logits[0, -1].argmax())]
        made += unread
    return made


def texts(engine, prompts, count, **settings):
    return np.transpose(list(engine.generate(prompts, max_new_tokens=count, **settings))).tolist()


def build(model, device, **settings):
    return tensorkiln.build(model, device=device, optimization_level=0, **settings)


@pytest.mark.parametrize("window", [3, 8, 16])
def test_positions_go_on_beyond_a_sliding_window(device, window):
    model = decoder(window)
    engine, expected = build(model, device), [greedy(model, prompt, 24) for prompt in PROMPTS]
    assert texts(engine, PROMPTS, 24) == expected
    state, text = engine.state(), list(PROMPTS[0])
    for _ in range(2):
        text += engine.generate(text[state.length :], max_new_tokens=12, state=state)
    assert text == PROMPTS[0] + expected[0]


def test_padding_stays_out_of_a_state_that_no_mask_guards(device):
    model = decoder(**SHORT_CONVOLUTION)
    assert texts(build(model, device), PROMPTS, 12) == [greedy(model, prompt, 12) for prompt in PROMPTS]


def test_an_input_that_all_texts_share_is_not_split_among_them(device):
    model, memory = decoder(4, **SHARED_MEMORY), normal(3, 16)
    expected = [greedy(model, prompt, 8, memory=memory) for prompt in PROMPTS]
    assert texts(build(model, device), PROMPTS, 8, inputs={"memory": memory}) == expected


def test_a_model_that_is_not_causal_reads_a_long_prompt_whole(device):
    model, prompt = decoder(**NOT_CAUSAL), np.random.default_rng(0).integers(0, 50, 1025).tolist()
    assert texts(build(model, device), [prompt], 8) == [greedy(model, prompt, 8)]
    with pytest.raises(tensorkiln.InvalidError, match=r"not causal.* takes 64 tokens, not 1025"):
        texts(build(model, device, dims={"s": (1, 1, 64)}), [prompt], 8)


def test_a_model_of_a_fixed_batch_is_tried_for_causality_too(device):
    model, prompts = decoder(**NOT_CAUSAL), [[7] * 8 + list(range(30)), list(range(38))]
    with pytest.raises(tensorkiln.InvalidError, match="not causal"):
        texts(build(model, device, dims={"b": (2, 2, 2), "s": (1, 1, 16)}), prompts, 2)
    causal = build(decoder(), device, dims={"b": (2, 2, 2), "s": (1, 1, 16)})
    assert texts(causal, prompts, 4) == [greedy(decoder(), prompt, 4) for prompt in prompts]


def test_the_last_positions_logits_show_that_a_model_is_not_causal(device):
    last, prompt = {"summary": "z = Slice(y, minus1, end, axis1)"}, list(range(38))
    with pytest.raises(tensorkiln.InvalidError, match="not causal"):
        texts(build(decoder(**NOT_CAUSAL | last), device, dims={"s": (1, 1, 16)}), [prompt], 2)
    causal = build(decoder(**last), device, dims={"s": (1, 1, 16)})
    assert texts(causal, [prompt], 4) == [greedy(decoder(), prompt, 4)]
