"""`padding_mask`, against ONNX Runtime on the real positions."""

import numpy as np
import onnx
import pytest
from onnx_models import normal, oracle, parse, reloaded_and_exported

import tensorkiln

WIDTH, VOCABULARY = 32, 50
ENCODER = """g (int64[{shape}] ids, int64[{mask_shape}] mask) => (float[] tokens, float[] pooled) {{
    words = Gather(vocabulary, ids)  count = Shape<start = 1>(ids)  places = Slice(table, axis0, count)
    h = Add(words, places)  real = Cast<to = 1>(mask)  gaps = Sub(one, real)  low = Mul(gaps, lowest)
    bias = Unsqueeze(low, middle)
    qw = MatMul(h, wq)  qr = Reshape(qw, heads)  q = Transpose<perm = [0, 2, 1, 3]>(qr)
    kw = MatMul(h, wk)  kr = Reshape(kw, heads)  k = Transpose<perm = [0, 2, 3, 1]>(kr)
    vw = MatMul(h, wv)  vr = Reshape(vw, heads)  v = Transpose<perm = [0, 2, 1, 3]>(vr)
    raw = MatMul(q, k)  scores = {masking}  weights = Softmax(scores)  a = MatMul(weights, v)
    at = Transpose<perm = [0, 2, 1, 3]>(a)  ar = Reshape(at, merged)  o = MatMul(ar, wo)  sum = Add(h, o)
    n = LayerNormalization(sum, gain)  {dense}  active = Tanh(wide)  tokens = Add(active, n)
    shares = Unsqueeze(real, axis2)  kept = Mul(tokens, shares)  pooled = {pooling}
}}"""
PLAIN = {
    "shape": "batch, length",
    "mask_shape": "batch, length",
    "masking": "Add(raw, bias)",
    "dense": "wide = MatMul(n, wd)",
    "pooling": "ReduceSum<keepdims = 0>(kept, axis1)",
}
FORMS = {
    "plain": {},
    "flattened": {
        "dense": "flat = Reshape(n, rows)  y = Gemm(flat, wd, gain)  like = Shape(n)  wide = Reshape(y, like)"
    },
    "as wide as long": {"shape": f"4, {WIDTH}", "mask_shape": f"4, {WIDTH}"},
    "a mask with sizes of its own": {"mask_shape": "rows, columns"},
    "a bias for each head": {"masking": "Sum(raw, bias, slopes)"},
}


def encoder(seed=0, **form):
    matrices = {name: normal(WIDTH, WIDTH, seed=seed + i) / 8 for i, name in enumerate(["wq", "wk", "wv", "wo", "wd"])}
    sizes = {"axis0": [0], "axis1": [1], "axis2": [2], "middle": [1, 2], "rows": [-1, WIDTH]}
    return parse(
        ENCODER.format(**PLAIN | form),
        **matrices,
        **sizes,
        heads=[0, 0, 4, 8],
        merged=[0, 0, WIDTH],
        vocabulary=normal(VOCABULARY, WIDTH),
        table=normal(256, WIDTH),
        gain=1 + normal(WIDTH) / 4,
        slopes=normal(4, 1, 1),
        one=np.float32(1),
        lowest=np.float32(-10000),
    )


def feed_of(mask):
    return {"ids": np.random.default_rng(0).integers(0, VOCABULARY, mask.shape), "mask": mask.astype(np.int64)}


def masks(length):
    right = np.arange(length) < np.array([[length], [1], [5], [0]])
    holes = np.random.default_rng(1).random((4, length)) < 0.3
    return [right, right[:, ::-1], holes, np.ones_like(right), np.zeros_like(right)]


def assert_real_positions_match(results, model, feed, atol=2e-5):
    tokens, pooled = oracle(model).run(None, feed)
    np.testing.assert_allclose(results[0], tokens * feed["mask"][..., None], atol=atol)
    np.testing.assert_allclose(results[1], pooled, atol=atol * feed["mask"].shape[1])
    assert not np.any(results[0][feed["mask"] == 0])


@pytest.mark.parametrize("form", FORMS)
def test_real_positions_keep_their_answers_and_padding_is_zero(device, form):
    model = encoder(**FORMS[form])
    built = tensorkiln.build(model, device=device, padding_mask="mask", optimization_level=0)
    engine, exported = reloaded_and_exported(built)
    for length in [WIDTH] if "shape" in FORMS[form] else [WIDTH, 7, 70]:
        for feed in map(feed_of, masks(length)):
            assert_real_positions_match(list(engine.run(feed).values()), model, feed)
            assert_real_positions_match(exported.run(None, feed), model, feed)


@pytest.mark.parametrize("form", ["plain", "flattened"])
def test_every_matmul_runs_on_the_packed_tokens(tmp_path, form):
    tensorkiln.build(encoder(**FORMS[form]), device="cpu", padding_mask="mask", dump_ir=tmp_path)
    lines = min(tmp_path.glob("device-*")).read_text().splitlines()
    shapes = [line.partition(" = ")[0] for line in lines if " = MatMul" in line]
    assert len(shapes) == 3 and all("max(" in shape for shape in shapes), shapes


@pytest.mark.parametrize(
    "form",
    [{"pooling": "ReduceMean<keepdims = 0>(tokens, axis1)"}, {"masking": "Identity(raw)"}],
    ids=["mean", "unmasked"],
)
def test_a_model_that_reads_its_padding_is_refused(form):
    with pytest.raises(tensorkiln.Error, match=r"changes the output .* Build without padding_mask"):
        tensorkiln.build(encoder(**form), device="cpu", padding_mask="mask")


def test_a_mask_that_is_no_input_is_refused():
    with pytest.raises(tensorkiln.Error, match=r"no input 'masks'.*mask"):
        tensorkiln.build(encoder(), device="cpu", padding_mask="masks")


def test_a_mask_of_another_shape_than_the_tokens_is_refused():
    engine = tensorkiln.build(encoder(**FORMS["a mask with sizes of its own"]), device="cpu", padding_mask="mask")
    with pytest.raises(tensorkiln.Error, match="one entry for each token"):
        engine.run({"ids": np.zeros((2, 6), np.int64), "mask": np.ones((1, 6), np.int64)})


def test_a_refit_and_int8_skip_padding_too():
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in encoder(seed=9).graph.initializer}
    weights = {name: array for name, array in weights.items() if name.startswith("w")}
    feed = feed_of(masks(40)[0])
    engine = tensorkiln.build(encoder(), device="cpu", padding_mask="mask")
    engine.refit(weights)
    assert_real_positions_match(list(engine.run(feed).values()), encoder(seed=9), feed)

    data = [{**feed, "ids": np.random.default_rng(seed).integers(0, VOCABULARY, (4, 40))} for seed in range(12)]
    engine = tensorkiln.build(encoder(), device="cpu", padding_mask="mask", precision="int8", calibration=data)
    assert "int8" in [layer.precision for layer in engine.layers]
    assert_real_positions_match(list(engine.run(feed).values()), encoder(), feed, atol=0.2)
    engine.refit(weights, calibration=data)
    assert_real_positions_match(list(engine.run(feed).values()), encoder(seed=9), feed, atol=0.2)
