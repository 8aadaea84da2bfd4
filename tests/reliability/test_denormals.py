"""An epsilon may be a denormal number, and must not count as zero."""

import numpy as np
import pytest
from onnx_models import oracle, parse

import tensorkiln

EXPRESSIONS = {
    "log of a maximum": "m = Max(x, epsilon)  y = Log(m)",
    "entropy": "m = Add(x, epsilon)  l = Log(m)  y = Mul(x, l)",
    "quotient": "a = Abs(x)  m = Add(a, epsilon)  y = Div(x, m)",
    "comparison": "m = Mul(x, epsilon)  above = Greater(m, zero)  y = Cast<to = 1>(above)",
    "log of a sum": "d = Sub(x, ninety)  e = Exp(d)  m = ReduceSum(e, last)  l = Log(m)  y = Add(l, x)",
    "after a product": "p = MatMul(x, w)  m = Add(p, epsilon)  y = Log(m)",
    "a bias, far from its reader": "p = MatMul(x, w)  m = Add(p, epsilons)  s = CumSum(m, one)  y = Log(s)",
}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_denormals_count(device, expression):
    model = parse(
        f"g (float[n, 64] x) => (float[n, 64] y) {{ {EXPRESSIONS[expression]} }}",
        epsilon=np.float32(1e-38),
        epsilons=np.linspace(1e-39, 1e-38, 64, dtype=np.float32),
        one=np.int64(1),
        zero=np.float32(0),
        ninety=np.float32(93),
        last=[1],
        w=np.eye(64, dtype=np.float32),
    )
    feed = {"x": np.random.default_rng(0).integers(0, 2, (4096, 64)).astype(np.float32)}
    expected = oracle(model).run(None, feed)[0]
    np.testing.assert_allclose(tensorkiln.build(model, device=device).run(feed)["y"], expected, rtol=1e-4)
