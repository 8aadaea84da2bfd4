"""What a GPU skips under a mask: hidden keys, and the rows of `padding_mask`. ONNX Runtime is the oracle."""

import contextlib

import numpy as np
import pytest
from onnx_models import normal, oracle, parse
from padded_encoder import FORMS, RELATIVE_BIAS_AND_UNFUSED_HEADS, assert_real_positions_match, encoder, feed_of

import tensorkiln

NAN_FOR_NEGATIVE_IDS = {
    "embedding": """found = Gather(vocabulary, ids)  id = Cast<to = 1>(ids)  root = Sqrt(id)  small = Tanh(root)
    column = Unsqueeze(small, axis2)  words = Add(found, column)"""
}
FIRST_TOKEN = {"pooling": "Slice(tokens, axis0, axis1, axis1)"}
CAUSAL = {
    "preparing": """first = Constant<value_int = 0>()  step = Constant<value_int = 1>()
    end = Squeeze(count)  at_key = Range(first, end, step)  at_query = Unsqueeze(at_key, axis1)
    seen = LessOrEqual(at_key, at_query)  never = Constant<value_float = -inf>()  both = Where(seen, bias, never)""",
    "masking": "Add(raw, both)",
}


def left_and_right_padding(batch, length):
    lengths = np.random.default_rng(2).integers(1, length, (batch, 1))
    lengths[:3, 0] = length, 1, 2
    right = np.arange(length) < lengths
    return [right, right[:, ::-1], np.ones_like(right), right & (np.arange(length) < 3)]


def build(model, **settings):
    return tensorkiln.build(model, device="cuda", padding_mask="mask", optimization_level=0, **settings)


@pytest.mark.parametrize(
    ("batch", "length", "form", "settings"),
    [
        (24, 300, {}, {"precision": "fp16"}),
        (24, 300, {}, {"precision": "fp16", "disable_passes": ["row_skipping"]}),
        (24, 300, FORMS["a bias for each head"], {"precision": "fp16"}),
        (150, 70, {}, {"precision": "fp16"}),
        (150, 70, {}, {"precision": "fp32"}),
        (5, 70, {}, {"precision": "fp16"}),
        (5, 70, {}, {"precision": "fp16", "exclude": ["Softmax"]}),
    ],
)
def test_skipped_rows_may_hold_anything(cuda, batch, length, form, settings):
    model = encoder(
        width=256, shape=f"{batch}, {length}", mask_shape=f"{batch}, {length}", **form | NAN_FOR_NEGATIVE_IDS
    )
    engine = build(model, **settings)
    for feed in map(feed_of, left_and_right_padding(batch, length)):
        with contextlib.suppress(tensorkiln.Error):  # It leaves NaN in every row.
            engine.run({"ids": np.full((batch, length), -1), "mask": np.ones_like(feed["mask"])})
        atol = 2e-2 if settings["precision"] == "fp16" else 5e-5
        assert_real_positions_match(list(engine.run(feed).values()), model, feed, atol)


def test_rows_that_run_whole_keep_the_models_own_mask(cuda):
    model = encoder(width=256, shape="24, 300", mask_shape="24, 300", **FIRST_TOKEN)
    engine = build(model, precision="fp16")
    right, left = left_and_right_padding(24, 300)[:2]
    feed = feed_of(np.where(np.arange(24)[:, None] % 2, right, left))
    (tokens, first), actual = oracle(model).run(None, feed), engine.run(feed)
    np.testing.assert_allclose(actual["tokens"], tokens * feed["mask"][..., None], atol=2e-2)
    np.testing.assert_allclose(actual["pooled"], first, atol=2e-2)


@pytest.mark.parametrize("form", [{}, RELATIVE_BIAS_AND_UNFUSED_HEADS], ids=["packed", "unpacked"])
def test_what_the_padding_holds_does_not_matter(cuda, form):
    model = encoder(width=64, shape="1, length", mask_shape="1, length", **form | NAN_FOR_NEGATIVE_IDS)
    engine, feed = build(model), feed_of(np.arange(50)[None] >= 29)
    results = engine.run(feed | {"ids": np.where(feed["mask"], feed["ids"], -1)})
    assert_real_positions_match(list(results.values()), model, feed, 5e-5)


@pytest.mark.parametrize("shape", [(24, 300), (150, 70)])
def test_the_tuner_may_overwrite_the_spans(cuda, shape):
    """The layers after attention reuse the memory of its spans, and the tuner then runs it again."""
    sizes = "{}, {}".format(*shape)
    dense = "hidden = MatMul(n, wd)  twice = Concat<axis = 2>(hidden, n)  tall = Concat<axis = 0>(wq, wk)  "
    model = encoder(width=256, shape=sizes, mask_shape=sizes, dense=dense + "wide = MatMul(twice, tall)")
    engine = tensorkiln.build(model, device=cuda, padding_mask="mask", precision="fp16", optimization_level=2)
    feed = feed_of(left_and_right_padding(*shape)[0])
    assert_real_positions_match(list(engine.run(feed).values()), model, feed, 2e-2)


def test_an_empty_batch_is_empty(cuda):
    assert build(encoder()).run(feed_of(np.ones((0, 9))))["tokens"].shape == (0, 9, 32)


def test_causal_attention_is_packed_too(cuda):
    model = encoder(width=256, **CAUSAL)
    feed = feed_of(left_and_right_padding(9, 150)[0])
    assert_real_positions_match(list(build(model).run(feed).values()), model, feed, 5e-5)


def test_a_nan_that_would_reach_another_sequence_is_an_error(cuda):
    feed = feed_of(left_and_right_padding(4, 20)[0])
    feed["ids"][1, 0] = -1
    model = encoder(**NAN_FOR_NEGATIVE_IDS)
    with pytest.raises(tensorkiln.Error, match="attention_packing"):
        build(model).run(feed)
    tokens = build(model, disable_passes=["attention_packing"]).run(feed)["tokens"]
    assert np.isnan(tokens).any(axis=(1, 2)).tolist() == [False, True, False, False]


@pytest.mark.parametrize("form", ["plain", "a bias for each head"])
def test_a_captured_run_takes_any_padding(cuda, form):
    torch = pytest.importorskip("torch")
    model = encoder(width=256, **FORMS[form])
    engine, graph = build(model, precision="fp16"), torch.cuda.CUDAGraph()
    ids, mask = torch.zeros(2, 12, 90, dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph):
        results = engine.run([ids, mask]).values()
    for feed in map(feed_of, left_and_right_padding(12, 90)):
        ids.copy_(torch.from_numpy(feed["ids"]))
        mask.copy_(torch.from_numpy(feed["mask"].copy()))
        graph.replay()
        assert_real_positions_match([torch.from_dlpack(y).cpu().numpy() for y in results], model, feed, 2e-2)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(("precision", "fill"), [("fp16", -65504), ("fp32", -65504), ("fp16", -1e9)])
def test_a_finite_mask_does_not_hide_a_key_with_a_larger_score(cuda, is_constant, precision, fill):
    mask = np.where(np.arange(512) < 100, 0, fill).astype(np.float32) * np.ones((512, 1), np.float32)
    q, k, v = np.full((3, 1, 2, 512, 64), 16384, np.float32)
    k[:, :, :500], k[:, :, 501:], v = 0, 0, normal(*v.shape)
    inputs = "float[1, 2, 512, 64] q, float[1, 2, 512, 64] k, float[1, 2, 512, 64] v"
    text = (
        f"g ({inputs}{', float[512, 512] mask' * (not is_constant)}) => (float[] y) {{ y = Attention(q, k, v, mask) }}"
    )
    model = parse(text, opset=23, **{"mask": mask} if is_constant else {})
    feed = {"q": q, "k": k, "v": v} | ({} if is_constant else {"mask": mask})
    y = tensorkiln.build(model, device="cuda", precision=precision, optimization_level=0).run(feed)["y"]
    np.testing.assert_allclose(y, oracle(model).run(None, feed)[0], atol=5e-3)
    np.testing.assert_allclose(y[0, :, 0], v[0, :, 500], atol=5e-3)
