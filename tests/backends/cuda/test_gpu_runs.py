"""Streams, graphs, caches and staging on a real GPU. PyTorch supplies the tensors and the expected values."""

import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx_models import parse

import tensorkiln

torch = pytest.importorskip("torch", reason="the GPU tests need PyTorch") if os.path.exists("/dev/nvidiactl") else None
pytestmark = pytest.mark.skipif(torch is None or not torch.cuda.is_available(), reason="no NVIDIA GPU")

WEIGHTS = (np.random.default_rng(0).standard_normal((3, 64, 64)) / 8).astype(np.float32)


def model():
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]> layers (float[n, 64] x) => (float[n, 64] y) {
            a = MatMul(x, w0)  b = Relu(a)  c = MatMul(b, w1)  d = Tanh(c)  y = MatMul(d, w2)
        }"""
    )
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{i}") for i, w in enumerate(WEIGHTS))
    return graph


def assert_right(y, x):
    x, y = (t if isinstance(t, np.ndarray) else t.cpu().numpy() for t in (x, y))
    np.testing.assert_allclose(y, np.tanh(np.maximum(x @ WEIGHTS[0], 0) @ WEIGHTS[1]) @ WEIGHTS[2], atol=1e-2)


def build(cache, **settings):
    return tensorkiln.build(model(), device="cuda", precision="fp16", timing_cache=str(cache), **settings)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def engine(cache):
    return build(cache)


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_new_addresses_are_followed_and_earlier_results_stay(cache, cuda_graph):
    engine = build(cache, cuda_graph=cuda_graph)
    inputs = [torch.randn(33, 64, device="cuda") for _ in range(40)]
    results = [engine.run([x])["y"] for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert_right(y, x)


def test_host_arrays_larger_than_the_staging_ring(engine):
    x = np.random.default_rng(1).standard_normal((30_001, 64), np.float32)
    for _ in range(3):
        assert_right(engine.run([x])["y"], x)


def test_a_run_follows_the_callers_stream(engine):
    for stream in [torch.cuda.Stream() for _ in range(3)] * 2:
        with torch.cuda.stream(stream):
            x = torch.zeros(9, 64, device="cuda")
            torch.cuda._sleep(5_000_000)
            x.normal_()
            assert_right(engine.run([x])["y"], x)


@pytest.mark.parametrize("warm_runs", [0, 3])
def test_a_run_inside_the_callers_capture(engine, warm_runs):
    x, graph = torch.randn(17 + warm_runs, 64, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(warm_runs):
        engine.run([x])
    with torch.cuda.graph(graph):
        y = engine.run([x])["y"]
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_right(y, x)


def test_the_callers_graph_outlives_a_run_at_a_larger_shape(cache):
    engine, x, graph = build(cache), torch.randn(40_000, 64, device="cuda"), torch.cuda.CUDAGraph()
    engine.run([x])
    with torch.cuda.graph(graph):
        y = engine.run([x])["y"]
    engine.run([torch.randn(400_000, 64, device="cuda")])
    bystanders = [torch.ones(3 << 20, device="cuda") for _ in range(8)]
    x.normal_()
    graph.replay()
    assert_right(y, x)
    assert all(bystander.min() == bystander.max() == 1 for bystander in bystanders)


def test_the_callers_graph_keeps_its_memory_and_then_frees_it(cache):
    x, graph = torch.randn(400_000, 64, device="cuda"), torch.cuda.CUDAGraph()
    engine = build(cache)
    with torch.cuda.graph(graph):
        y = engine.run([x])["y"]
    del engine
    gc.collect()
    bystanders = [torch.ones(3 << 20, device="cuda") for _ in range(8)]
    graph.replay()
    assert_right(y, x)
    assert all(bystander.min() == bystander.max() == 1 for bystander in bystanders)
    free, size = torch.cuda.mem_get_info()[0], y.nbytes
    del graph, y
    deadline = time.monotonic() + 10
    while torch.cuda.mem_get_info()[0] <= free + size:
        assert time.monotonic() < deadline


def test_the_callers_graph_sees_refits_of_an_engine_that_is_replaced(cache):
    anchored = model()
    anchored.graph.output.append(onnx.helper.make_tensor_value_info("w2", onnx.TensorProto.FLOAT, [64, 64]))
    engine = tensorkiln.build(anchored, device="cuda", timing_cache=str(cache), optimization_level=0)
    x, graph = torch.randn(5, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = engine.run([x])
    for scale in (2, -1):
        engine.refit({"w2": scale * WEIGHTS[2]})
        graph.replay()
        assert_right(outputs["y"] / scale, x)
        np.testing.assert_array_equal(outputs["w2"].cpu(), scale * WEIGHTS[2])


def test_a_fault_in_a_replay_of_the_callers_graph_is_raised(cache):
    lookup = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (int64[2] i) => (float[2, 64] y) { y = Gather(table, i) }'
    )
    lookup.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS[0], "table"))
    engine = tensorkiln.build(lookup, device="cuda", timing_cache=str(cache), optimization_level=0)
    ids, graph = torch.tensor([1, 64], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = engine.run([ids])["y"]
    graph.replay()
    with pytest.raises(ValueError, match="out of range"):
        engine.synchronize()
    ids[1] = 2
    graph.replay()
    engine.synchronize()
    np.testing.assert_array_equal(y.cpu(), WEIGHTS[0][1:3])


@pytest.mark.parametrize("is_by_sample", [False, True])
def test_a_faint_input_on_the_gpu_is_refused_in_any_run(is_by_sample):
    ending = "n = ReduceL2<axes = [1]>(a)  u = Div(a, n)  y = MatMul(u, w)" if is_by_sample else "y = MatMul(a, w)"
    model = parse(f"g (float[n, 64] x) => (float[n, 64] y) {{ a = MatMul(x, w)  {ending} }}", opset=17, w=WEIGHTS[0])
    engine, x = tensorkiln.build(model, device="cuda", precision="fp16"), torch.randn(3000, 64, device="cuda")
    late = torch.cat([x[1:] * is_by_sample, x[:1]])
    faint = torch.cat([late[:-1], late[-1:] * 1e-8])
    for passing in (x, late, 0 * x):
        engine.run([passing])
        engine.synchronize()
        with pytest.raises(ValueError, match="too small for FP16"):
            engine.run([faint])
            engine.synchronize()


def test_another_thread_may_synchronise_the_device(engine):
    done = threading.Event()

    def disturb():
        while not done.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        disturbing = pool.submit(disturb)
        try:
            for rows in range(100, 200):
                x = np.ones((rows, 64), np.float32)
                for _ in range(3):
                    assert_right(engine.run([x])["y"], x)
        finally:
            done.set()
        disturbing.result()


@pytest.mark.parametrize("through", ["run", "context", "own stream"])
def test_a_run_in_another_stream_waits_for_pytorchs(engine, through):
    side, x, y = torch.cuda.Stream(), torch.zeros(9, 64, device="cuda"), torch.zeros(9, 64, device="cuda")
    context = engine.context(side if through == "context" else None)
    context.bind("x", x)
    context.bind("y", y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            torch.cuda._sleep(20_000_000)
            x.normal_()
            if through == "run":
                y = engine.run([x], stream=side)["y"]
            else:
                context.enqueue()
                context.synchronize()
            assert_right(y, x)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "int8", "uint8", "int64", "bool"])
def test_inputs_of_any_strides_and_type_are_converted_exactly(cache, dtype):
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[a, b, c] x) => (float[a, b, c] y) { y = Neg(x) }'
    )
    engine = tensorkiln.build(graph, device="cuda", timing_cache=str(cache))
    whole = (torch.rand(6, 35, 70, device="cuda") * 100).to(getattr(torch, dtype))
    for x in (
        whole,
        whole.permute(2, 0, 1),
        whole[1::2, 3:, ::3],
        whole[:1, :, :1].expand(4, 35, 9),
        whole[:1, :1, :1],
    ):
        assert torch.equal(engine.run([x])["y"], -x.float())


def test_a_conversion_on_the_gpu_never_changes_an_integer(cache):
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (int32[n] x) => (int32[n] y) { y = Neg(x) }'
    )
    engine = tensorkiln.build(graph, device="cuda", timing_cache=str(cache))
    for bad in ([1, 2**31], [1.0, 0.5], [float("nan")]):
        with pytest.raises(ValueError, match="would change its values"):
            engine.run([torch.tensor(bad, device="cuda")])
        assert engine.run([torch.tensor([7, 1 - 2**31], device="cuda")])["y"].tolist() == [-7, 2**31 - 1]


def test_running_out_of_memory_says_how_much_was_needed(cache):
    """All 20 running sums are alive at once, and would take 16 GiB each."""
    sums = " ".join(f"a{i} = Add({f'a{i - 1}' if i else 'x'}, row)  s{i} = CumSum(a{i}, one)" for i in range(20))
    graph = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> large (double[n, 1] x) => (double y) <int64 one = {{1}}> {{
            row = Transpose(x)  {sums}  all = Sum({", ".join(f"s{i}" for i in range(20))})
            y = ReduceMax<keepdims = 0>(all)
        }}"""
    )
    engine = tensorkiln.build(graph, device="cuda", optimization_level=0, timing_cache=str(cache))
    for _ in range(2):
        with pytest.raises(tensorkiln.Error, match=r"out of memory: 3[\d.]+ GiB more is needed, and .* is free"):
            engine.run([np.ones((46_000, 1))])
        assert engine.run([np.ones((3, 1))])["y"] == 3 * sum(range(2, 22))


def test_contexts_run_side_by_side(engine):
    def work(rows):
        context, x, y = engine.context(), torch.randn(rows, 64, device="cuda"), torch.empty(rows, 64, device="cuda")
        context.bind("x", x)
        context.bind("y", y)
        for _ in range(50):
            context.enqueue()
        context.synchronize()
        assert_right(y, x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 7, 64, 1000] * 2))


def test_a_refit_reaches_a_weight_of_one_element(cache):
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]> score (float[n, 64] x) => (float[n, 1] y) {
            a = MatMul(x, w)  c = ReduceSum(b)  y = Add(a, c)
        }"""
    )
    weights = {"w": WEIGHTS[0, :, :1].copy(), "b": np.float32([0.5, 1])}
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    engine = tensorkiln.build(graph, device="cuda", precision="fp16", timing_cache=str(cache))
    x = np.ones((3, 64), np.float32)
    engine.run([x])
    engine.refit({"b": np.float32([-3, -1])})
    np.testing.assert_allclose(engine.run([x])["y"], x @ weights["w"] - 4, atol=1e-2)


def test_an_engine_loads_without_nvrtc_but_a_build_says_what_is_missing(engine, tmp_path):
    engine.save(tmp_path / "engine.kiln")
    onnx.save(model(), tmp_path / "model.onnx")
    script = """
import numpy, tensorkiln
engine = tensorkiln.load("engine.kiln", replan=False)
numpy.save("y.npy", engine.run([numpy.ones((5, 64), "f")])["y"])
tensorkiln.build("model.onnx", device="cuda", timing_cache="")
"""
    environment = os.environ | {"KILN_NVRTC": str(tmp_path / "none"), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "NVRTC" in done.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), engine.run([np.ones((5, 64), "f")])["y"])


def test_a_warm_cache_repeats_the_choices_and_a_damaged_one_is_rebuilt(engine, cache):
    assert build(cache).layers == engine.layers
    for entry in (cache / "cuda").iterdir():
        entry.write_bytes(entry.read_bytes()[:-3])
    x = np.ones((2, 64), np.float32)
    assert_right(build(cache, optimization_level=1).run([x])["y"], x)


def test_builds_share_a_cache_and_need_none(tmp_path, caplog):
    (tmp_path / "file").touch()
    caches, x = [tmp_path / "shared"] * 4 + [tmp_path / "file"], np.ones((2, 64), np.float32)
    with ThreadPoolExecutor(len(caches)) as pool:
        for engine in pool.map(lambda folder: build(folder, optimization_level=1), caches):
            assert_right(engine.run([x])["y"], x)
    assert caplog.text.count("cannot write to") == 1
