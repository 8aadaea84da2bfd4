"""The same engine and input give the same bits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_models import normal, parse

import tensorkiln

# Long sums of every kind, which a kernel might split among threads in the order that they come.
NETWORK = """g (float[n, 16, 12, 12] x) => (float[n, 10] y, float total, float[n, 32, 144] mixed) {
    a = Conv<pads = [1, 1, 1, 1]>(x, kernel)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1], group = 32>(b, depthwise)
    rows = Reshape(c, as_rows)  normal = LayerNormalization(rows, scale)  keys = Transpose<perm = [0, 2, 1]>(normal)
    scores = MatMul(normal, keys)  shares = Softmax(scores)  mixed = MatMul(shares, rows)
    flat = Flatten(mixed)  y = MatMul(flat, dense)  total = ReduceSum<keepdims = 0>(c)
}"""
WEIGHTS = {
    "kernel": normal(32, 16, 3, 3) / 12,
    "depthwise": normal(32, 1, 3, 3) / 3,
    "as_rows": [0, 32, 144],
    "scale": normal(144) / 4,
    "dense": normal(32 * 144, 10) / 64,
}


def bits(engine, inputs):
    return [result.tobytes() for result in engine.run(inputs).values()]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_every_run_gives_the_same_bits(device, precision):
    """After other shapes, beside other threads, and in a copy that was saved and loaded."""
    inputs = [[normal(n, 16, 12, 12)] for n in (1, 5, 2)]
    settings = {"calibration": inputs[1]} if precision == "int8" else {}
    model = parse(NETWORK, **WEIGHTS)
    engine = tensorkiln.build(model, device=device, precision=precision, threads=3, optimization_level=1, **settings)
    first = [bits(engine, each) for each in inputs]
    with ThreadPoolExecutor(3) as pool:
        for each_engine in (engine, tensorkiln.load(engine.serialize(), threads=3)):
            assert list(pool.map(bits, [each_engine] * 30, inputs * 10)) == first * 10


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_a_scatter_with_repeated_indices_gives_the_same_bits(device, reduction):
    node = f'y = ScatterElements<reduction = "{reduction}">(x, i, u)'
    model = parse(f"g (float[4] x, int64[n] i, float[n] u) => (float[4] y) {{ {node} }}")
    engine = tensorkiln.build(model, device=device, optimization_level=0)
    inputs = [normal(4), np.arange(5000) % 4, normal(5000)]
    assert [bits(engine, inputs) for _ in range(20)] == [bits(engine, inputs)] * 20
