import threading

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx_models import normal, oracle, parse

import tensorkiln

# The filters are too large for the engine to keep a copy of beside their folded form.
SHAPES = {"filters": (32, 32, 3, 3), "gamma": (32,), "beta": (32,), "mean": (32,), "q": (4, 16), "k": (4, 16)}
X = normal(2, 32, 6, 6)


def weights(seed):
    arrays = {name: normal(*shape, seed=seed + i) / 4 for i, (name, shape) in enumerate(SHAPES.items())}
    return {**arrays, "variance": 1 + normal(32, seed=seed) ** 2}


def network(arrays):
    text = """g (float[N, 32, 6, 6] x) => (float[N, 32, 4, 16] y) {
        conv = Conv(x, filters)
        normed = BatchNormalization(conv, gamma, beta, mean, variance)
        relu = Relu(normed)
        a = MatMul(relu, q)
        b = MatMul(relu, k)
        y = Sub(a, b)
    }"""
    return parse(text, **arrays)


def error_of(engine, arrays):
    (expected,) = oracle(network(arrays)).run(None, {"x": X})
    return np.linalg.norm(engine.run([X])["y"] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_refit_equals_a_fresh_build(device, precision):
    settings = {"device": device, "precision": precision, "optimization_level": 0}
    equal_by_chance = {**weights(0), "k": weights(0)["q"]}
    engine = tensorkiln.load(tensorkiln.build(network(equal_by_chance), **settings).serialize())
    context, y = engine.context(), np.empty((2, 32, 4, 16), np.float32)
    context.bind("x", X)
    context.bind("y", y)
    for _ in range(3):
        context.enqueue()
    engine.refit(weights(10))
    context.enqueue()
    context.synchronize()
    fresh = tensorkiln.build(network(weights(10)), **settings).run([X])["y"]
    for refitted in (y, engine.run([X])["y"], tensorkiln.load(engine.serialize()).run([X])["y"]):
        np.testing.assert_array_equal(refitted, fresh)
    assert error_of(engine, weights(10)) < (1e-5 if precision == "fp32" else 5e-3)


@pytest.mark.parametrize(
    "write",
    [
        lambda path, arrays: path.write_bytes(network(arrays).SerializeToString()),
        lambda path, arrays: np.savez_compressed(path, **arrays),
        lambda path, arrays: safetensors.numpy.save_file(arrays, path),
    ],
    ids=["onnx", "npz", "safetensors"],
)
def test_weights_come_from_a_file_of_any_name(write, tmp_path):
    engine = tensorkiln.build(network(weights(0)), device="cpu")
    write(tmp_path / "new.npz", weights(10))
    engine.refit(tmp_path / "new.npz")
    (tmp_path / "new.npz").write_bytes(b"")
    assert error_of(tensorkiln.load(engine.serialize()), weights(10)) < 1e-5


def test_a_partial_refit_works_or_names_its_partners():
    engine, new = tensorkiln.build(network(weights(0)), device="cpu"), weights(10)
    assert {spec.name: spec.shape for spec in engine.weights} == {**SHAPES, "variance": (32,)}
    with pytest.raises(ValueError, match=r"must be given too: filters$"):
        engine.refit({"gamma": new["gamma"]})
    current = weights(0)
    for name in ("q", "beta", "filters", "mean"):
        engine.refit({name: new[name]})
        current[name] = new[name]
        assert error_of(engine, current) < 1e-5, name


@pytest.mark.parametrize(
    ("bad", "message"),
    [({"gama": normal(32)}, "no weight 'gama'. Did you mean 'gamma'"), ({"k": normal(16, 4)}, r"shape \[4, 16\]")],
)
def test_a_refused_refit_changes_nothing(bad, message):
    engine = tensorkiln.build(network(weights(0)), device="cpu")
    with pytest.raises(ValueError, match=message):
        engine.refit({**weights(10), **bad})
    assert error_of(engine, weights(0)) < 1e-5


def test_another_model_is_refused(lenet):
    with pytest.raises(ValueError, match="another model"):
        tensorkiln.build(network(weights(0)), device="cpu").refit(lenet / "lenet5.onnx")


def test_a_weight_that_decided_a_shape_cannot_change():
    scales = np.float32([1, 1, 2, 2])
    model = parse('g (float[1, 1, 2, 2] x) => (float[1, 1, 4, 4] y) { y = Resize(x, "", scales) }', scales=scales)
    engine = tensorkiln.build(model, device="cpu")
    engine.refit({"scales": scales})
    with pytest.raises(ValueError, match="'scales' cannot change"):
        engine.refit({"scales": scales * 2})


def test_int8_weights_are_quantised_again(device, caplog):
    data = [[normal(4, 32, 6, 6, seed=seed)] for seed in range(4)]
    engine = tensorkiln.build(network(weights(0)), device=device, precision="int8", calibration=data)
    tuned = {**weights(0), "filters": weights(10)["filters"], "q": weights(10)["q"]}
    engine.refit(tuned)
    assert "without bias correction" in caplog.text
    assert any(layer.precision == "int8" for layer in engine.layers)
    assert error_of(engine, tuned) < 0.1


def test_runs_in_flight_see_old_or_new_weights(device):
    engine = tensorkiln.build(network(weights(0)), device=device, optimization_level=0)
    answers = [engine.run([X])["y"].tobytes()]
    engine.refit(weights(10))
    answers.append(engine.run([X])["y"].tobytes())
    seen, done = set(), threading.Event()

    def serve():
        while not done.is_set():
            seen.add(engine.run([X])["y"].tobytes())

    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(6):
            engine.refit(weights(10 * (turn % 2)))
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert seen
    assert seen <= set(answers)


def test_a_graph_that_the_caller_captured_sees_the_new_weights(cuda):
    torch = pytest.importorskip("torch")
    engine = tensorkiln.build(network(weights(0)), device=cuda, precision="fp16")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    context, y = engine.context(stream), torch.empty(2, 32, 4, 16, device="cuda")
    context.bind("x", torch.from_numpy(X).cuda())
    context.bind("y", y)
    context.enqueue()
    context.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        context.enqueue()
    engine.refit(weights(10))
    graph.replay()
    np.testing.assert_array_equal(y.cpu().numpy(), engine.run([X])["y"])
    assert error_of(engine, weights(10)) < 5e-3


def one_output_head(bias, slope, gain):
    text = """g (float[N, 4] x) => (float[N, 1] y) {
        a = Gemm(x, w, bias)  b = MatMul(x, w)  c = Add(b, shift)  d = Add(a, c)  e = PRelu(d, slope)  y = Mul(e, gain)
    }"""
    single = {"bias": np.float32([bias]), "shift": np.float32([2 * bias]), "slope": np.float32([slope])}
    return parse(text, w=normal(4, 1), gain=np.float32(gain), **single)


def test_weights_of_one_element_are_refitted_or_refused(device, tmp_path):
    engine, x = tensorkiln.build(one_output_head(0.5, 0.1, 3), device=device, optimization_level=0), normal(6, 4)
    retrained = one_output_head(-0.25, 0.7, 3)
    (tmp_path / "new.onnx").write_bytes(retrained.SerializeToString())
    engine.refit(tmp_path / "new.onnx")
    np.testing.assert_allclose(engine.run([x])["y"], oracle(retrained).run(None, {"x": x})[0], atol=1e-5)
    (tmp_path / "new.onnx").write_bytes(one_output_head(0.5, 0.1, 4).SerializeToString())
    with pytest.raises(tensorkiln.InvalidError, match="'gain' cannot change"):
        engine.refit(tmp_path / "new.onnx")


def test_a_weight_beyond_fp16_is_refused():
    engine = tensorkiln.build(network(weights(0)), device="cpu", precision="fp16", optimization_level=0)
    with pytest.raises(tensorkiln.InvalidError, match=r"'[qk]' is now too large for FP16"):
        engine.refit({**weights(0), "q": np.full((4, 16), 1e5, np.float32)})
    assert error_of(engine, weights(0)) < 1e-2


def test_a_tied_weight_is_known_by_each_of_its_names():
    def model(w):
        return parse("g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, head) }", head=w)

    old, new, feed = model(normal(4, 4)), normal(4, 4, seed=1), {"x": normal(2, 4)}
    onnx.helper.set_model_props(old, {"kiln.tied_weights": "table,head"})
    for weights in ({"table": new}, {"table": new, "head": new}):
        engine = tensorkiln.build(old, device="cpu")
        engine.refit(weights)
        np.testing.assert_allclose(engine.run(feed)["y"], oracle(model(new)).run(None, feed)[0], atol=1e-5)
    with pytest.raises(ValueError, match="tied in the engine, but differ"):
        engine.refit({"table": new, "head": new + 1})
