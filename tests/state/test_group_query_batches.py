"""Prompts of different lengths as one batch, for decoders in the form that onnxruntime-genai's builder writes."""

import numpy as np
import pytest
from onnx_models import normal, oracle, parse

import tensorkiln

PROMPTS = [[5, 9, 3, 44, 17, 2, 8], [8, 2], [1], [7, 7, 30, 4]]
LOOKED_UP = "places = Gather(table, position_ids)  h = Add(words, places)"
COUNTED = """past_size = Shape<start = 2, end = 3>(past_key)  first = Squeeze(past_size)
    new = Shape<start = 1>(input_ids)  both = Add(past_size, new)  end = Squeeze(both)
    step = Squeeze(one)  counted = Range(first, end, step)  places = Gather(table, counted)  h = Add(words, places)"""
# How a model gets its positions, GroupQueryAttention's attributes and further operands, and whether it can be a batch.
FORMS = {
    "rotary": ("h = Identity(words)", ", do_rotary = 1", ", cos, sin", True),
    "window": ("h = Identity(words)", ", do_rotary = 1, local_window_size = 3", ", cos, sin", True),
    "rotary by ids": ("h = Identity(words)", ", do_rotary = 1", ", cos, sin, position_ids", True),
    "looked up": (LOOKED_UP, "", "", True),
    "counted": (COUNTED, "", "", False),
}


def decoder(form):
    start, attributes, operands, _ = FORMS[form]
    ids = ", int64[n, s] position_ids" if "position_ids" in start + operands else ""
    caches = "float[n, 1, p, 16] past_key, float[n, 1, p, 16] past_value"
    text = f"""g (int64[n, s] input_ids, int64[n, t] attention_mask, {caches}{ids})
            => (float[n, s, 50] logits, float[n, 1, t, 16] present_key, float[n, 1, t, 16] present_value) {{
        count = ReduceSum<keepdims = 0>(attention_mask, one)  wide = Sub(count, one)  last = Cast<to = 6>(wide)
        size = Shape<start = 1>(attention_mask)  total = Cast<to = 6>(size)
        words = Gather(vocabulary, input_ids)  {start}  packed = MatMul(h, projections)
        a, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1{attributes}>(
            packed, "", "", past_key, past_value, last, total{operands})
        mixed = Add(a, h)  logits = MatMul(mixed, head)
    }}"""
    angles = np.arange(40)[:, None] * 0.8 ** np.arange(8)
    weights = {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles)), "table": normal(40, 32)}
    weights |= {"vocabulary": normal(50, 32), "projections": normal(32, 64) / 3, "head": normal(32, 50)}
    return parse(text, one=[1], **weights)


def greedy(session, prompt, count):
    text, empty = list(prompt), np.zeros((1, 1, 0, 16), np.float32)
    for _ in range(count):
        ids = np.int64([text])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(text))[None]}
        feed = {port.name: feed.get(port.name, empty) for port in session.get_inputs()}
        text.append(int(session.run(["logits"], feed)[0][0, -1].argmax()))
    return text[len(prompt) :]


@pytest.mark.parametrize("longest_run", [3, 64])
@pytest.mark.parametrize("form", FORMS)
def test_unequal_prompts_are_one_batch_where_padding_cannot_show(device, form, longest_run):
    model = decoder(form)
    # An engine that takes no fewer than two texts shows whether they ran one by one.
    dims = {"n": (2 if FORMS[form][3] else 1, 4, 4), "s": (1, 1, longest_run)}
    engine = tensorkiln.build(model, device=device, optimization_level=0, dims=dims)
    texts = np.transpose(list(engine.generate(PROMPTS, max_new_tokens=12))).tolist()
    assert texts == [greedy(oracle(model), prompt, 12) for prompt in PROMPTS]
