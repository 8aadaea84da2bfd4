"""A small encoder for the tests of `padding_mask`."""

import numpy as np
from onnx_models import normal, oracle, parse

WIDTH, VOCABULARY = 32, 50
ENCODER = """g (int64[{shape}] ids, int64[{mask_shape}] mask) => (float[] tokens, float[] pooled) {{
    {embedding}  count = Shape<start = 1>(ids)  places = Slice(table, axis0, count)
    h = Add(words, places)  real = Cast<to = 1>(mask)  gaps = Sub(one, real)  low = Mul(gaps, lowest)
    bias = Unsqueeze(low, middle)
    qw = MatMul(h, wq)  qr = Reshape(qw, heads)  q = Transpose<perm = [0, 2, 1, 3]>(qr)
    kw = MatMul(h, wk)  kr = Reshape(kw, heads)  k = Transpose<perm = [0, 2, 3, 1]>(kr)
    vw = MatMul(h, wv)  vr = Reshape(vw, heads)  v = Transpose<perm = [0, 2, 1, 3]>(vr)
    raw = MatMul(q, k)  {preparing}  scores = {masking}  weights = Softmax(scores)  a = MatMul(weights, v)
    at = Transpose<perm = [0, 2, 1, 3]>(a)  ar = Reshape(at, merged)  o = MatMul(ar, wo)  sum = Add(h, o)
    n = LayerNormalization(sum, gain)  {dense}  active = Tanh(wide)  tokens = Add(active, n)
    shares = Unsqueeze(real, axis2)  kept = Mul(tokens, shares)  {before_pooling}  pooled = {pooling}
}}"""
PLAIN = {
    "shape": "batch, length",
    "mask_shape": "batch, length",
    "embedding": "words = Gather(vocabulary, ids)",
    "preparing": "",
    "masking": "Add(raw, bias)",
    "dense": "wide = MatMul(n, wd)",
    "before_pooling": "",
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

RELATIVE_BIAS_AND_UNFUSED_HEADS = {
    "preparing": """first = Constant<value_int = 0>()  step = Constant<value_int = 1>()  end = Squeeze(count)
    at_key = Range(first, end, step)  at_query = Unsqueeze(at_key, axis1)  gap = Sub(at_key, at_query)
    apart = Cast<to = 1>(gap)  far = Abs(apart)  by_head = Unsqueeze(far, axis0)  each = Unsqueeze(by_head, axis0)
    relative = Mul(each, slopes)  both = Add(relative, bias)""",
    "masking": "Add(raw, both)",
    "dense": """fours = Constant<value_ints = [0, 0, -1, 4]>()  x = MatMul(n, wd)  xr = Reshape(x, fours)
    xq = Transpose<perm = [0, 2, 1, 3]>(xr)  xk = Transpose<perm = [0, 2, 3, 1]>(xr)  raw2 = MatMul(xq, xk)
    scores2 = Add(raw2, bias)  weights2 = Softmax(scores2)  a2 = MatMul(weights2, xq)
    at2 = Transpose<perm = [0, 2, 1, 3]>(a2)  wide = Reshape(at2, merged)""",
}


def encoder(seed=0, width=WIDTH, **form):
    names = ["wq", "wk", "wv", "wo", "wd"]
    matrices = {name: normal(width, width, seed=seed + i) / (2 * width) ** 0.5 for i, name in enumerate(names)}
    matrices["wq"] *= (WIDTH / width) ** 0.5
    sizes = {"axis0": [0], "axis1": [1], "axis2": [2], "middle": [1, 2], "rows": [-1, width]}
    return parse(
        ENCODER.format(**PLAIN | form),
        **matrices,
        **sizes,
        heads=[0, 0, 4, width // 4],
        merged=[0, 0, width],
        vocabulary=normal(VOCABULARY, width),
        table=normal(8 * width, width),
        gain=1 + normal(width) / 4,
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
