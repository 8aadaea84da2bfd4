"""`fallback="mxnet"`, in an environment that has MXNet."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln

mx = pytest.importorskip("mxnet", reason="needs MXNet: run make test-frameworks")
RANDOM = np.random.default_rng(0)
WEIGHTS = {"first_weight": (4, 3, 3, 3), "first_bias": (4,), "last_weight": (2, 9, 1, 1), "last_bias": (2,)}


def check(symbol, folder, *shapes, **settings):
    """Builds, saves and loads an engine, and compares it with MXNet at each shape."""
    names = [name for name in symbol.list_arguments() if name in WEIGHTS]
    weights = {name: mx.nd.array(RANDOM.standard_normal(WEIGHTS[name]) / 4) for name in names}
    mx.model.save_checkpoint(str(folder / "model"), 0, symbol, weights, {})
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    settings |= {"inputs": [tensorkiln.Input("data", shape=shape)], "optimization_level": 0}
    engine = tensorkiln.load(tensorkiln.build(folder / "model-symbol.json", fallback="mxnet", **settings).serialize())
    feeds = [RANDOM.standard_normal(each).astype(np.float32) for each in shapes]
    expected = [[result.asnumpy() for result in symbol.eval(data=mx.nd.array(x), **weights)] for x in feeds]
    with ThreadPoolExecutor(2) as pool:
        for results, wanted in zip(list(pool.map(lambda x: engine.run([x]), feeds)), expected, strict=True):
            for actual, each in zip(results.values(), wanted, strict=True):
                np.testing.assert_allclose(actual, each, rtol=1e-4, atol=1e-5)
    return engine


def left(engine):
    return [layer.op for layer in engine.layers if layer.device == "mxnet"]


def first_layer():
    return mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), pad=(1, 1), num_filter=4, name="first")


def test_an_unknown_op_between_two_layers(tmp_path):
    x = first_layer()
    matched = mx.sym.Correlation(x, mx.sym.tanh(x), max_displacement=1, pad_size=1)
    symbol = mx.sym.Convolution(matched, kernel=(1, 1), num_filter=2, name="last")
    engine = check(symbol, tmp_path, (1, 3, 8, 8), (3, 3, 5, 9))
    assert left(engine) == ["Correlation"]
    assert engine.outputs[0].shape == (engine.inputs[0].shape[0], 2, *engine.inputs[0].shape[2:])
    with pytest.raises(tensorkiln.InvalidError, match="Correlation"):
        tensorkiln.build(tmp_path / "model-symbol.json")


def test_several_results_and_sizes_that_data_decide(tmp_path):
    x = mx.sym.var("data")
    sign, logarithm = mx.sym.linalg.slogdet(x)
    kept = mx.sym.contrib.boolean_mask(x, sign > 0)
    engine = check(mx.sym.Group([logarithm * 2, kept + 1]), tmp_path, (12, 3, 3), (20, 3, 3))
    assert len(left(engine)) == 2


def test_an_excluded_node(tmp_path, caplog):
    engine = check(mx.sym.tanh(first_layer()), tmp_path, (2, 3, 8, 8), exclude=["Convolution"])
    assert left(engine) == ["Convolution"] and "cannot move" not in caplog.text


def test_an_op_that_mxnet_lacks_too(tmp_path):
    (tmp_path / "odd-symbol.json").write_text(mx.sym.tanh(mx.sym.var("data")).tojson().replace('"tanh"', '"Odd"'))
    with pytest.raises(tensorkiln.InvalidError, match="MXNet cannot run 'Odd' either"):
        tensorkiln.build(tmp_path / "odd-symbol.json", fallback="mxnet", inputs=[tensorkiln.Input(shape=[2])])
