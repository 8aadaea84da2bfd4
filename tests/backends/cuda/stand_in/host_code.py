"""The CUDA host code against the stand-in driver. test_stand_in.py runs this in a process that finds that driver."""

import ctypes
import gc
import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Timer

import numpy as np
import pytest
from onnx_models import normal, parse
from tiny_decoders import decoder, step_inputs

import tensorkiln

driver = ctypes.CDLL("libcuda.so.1")
driver.stand_in_take_log.restype = ctypes.c_char_p
driver.stand_in_used_bytes.restype = ctypes.c_size_t
driver.stand_in_end_capture.restype = ctypes.c_void_p
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
PER_THREAD, SIDE, OTHER = 2, 50, 60
INDEX_FAULT = 2
LAYERS = "a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, w)"


class OnGpu:
    """A NumPy array that claims to be on the first GPU."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__()
        ctypes.c_int32.from_address(capsule_pointer(capsule, b"dltensor") + 8).value = 2
        return capsule


X = OnGpu(normal(8, 64))


def build(body=LAYERS, outputs="", device="cuda", **weights):
    model = parse(f"g (float[n, 64] x) => (float[n, 64] y{outputs}) {{ {body} }}", w=normal(64, 64), **weights)
    return tensorkiln.build(model, device=device, optimization_level=0)


def calls():
    """Since the last time, each as its name and numbers."""
    return [(name, *map(int, rest)) for name, *rest in map(str.split, driver.stand_in_take_log().decode().splitlines())]


def named(name, log):
    return [call[1:] for call in log if call[0] == name]


def launches_seen(log):
    """For each stream, the positions in `log` of the launches that its later work is ordered behind."""
    seen, events = defaultdict(set), defaultdict(set)
    for position, (name, *numbers) in enumerate(log):
        if name == "launch":
            seen[numbers[0]].add(position)
        elif name == "record":
            events[numbers[1]] = set(seen[numbers[0]])
        elif name == "wait":
            seen[numbers[0]] |= events[numbers[1]]
    return seen


def assert_one_after_another(log):
    launches = [(position, call[1]) for position, call in enumerate(log) if call[0] == "launch"]
    assert len({stream for _, stream in launches}) > 1
    for count, (position, stream) in enumerate(launches):
        assert len(launches_seen(log[:position])[stream]) == count


def thread_ids():
    return set(os.listdir("/proc/self/task"))


@contextmanager
def captured(work):
    """Gives the memory that `work` allocated, while its graph lives."""
    gc.collect()  # An earlier test's engine would otherwise be freed in the middle.
    calls()
    driver.stand_in_begin_capture(SIDE)
    try:
        work()
    finally:
        graph = ctypes.c_void_p(driver.stand_in_end_capture(SIDE))
    log = calls()
    assert not named("free", log)
    yield named("allocate", log)
    threads = thread_ids()
    driver.stand_in_destroy_graph(graph)
    # A thread of its own frees the graph's memory, which must not show in a later test's calls.
    freeing, deadline = thread_ids() - threads, time.monotonic() + 10
    while freeing & thread_ids() and time.monotonic() < deadline:
        time.sleep(0.001)


def device_holds(values, copies):
    return any(values.tobytes() in ctypes.string_at(address, size) for _, address, size in copies)


def test_graphs_are_built_from_nodes_that_may_overlap():
    engine = build()
    engine.run([X])
    calls()
    engine.run([X])
    log = calls()
    assert len(named("add_node", log)) == len(engine.layers) > 1
    assert named("add_edge", log) == [(1,)] * (len(engine.layers) - 1)
    assert len(named("launch", log)) == 1


@pytest.mark.parametrize("start", ["masked", "counted", "summed"])
def test_one_graph_serves_every_token_and_a_step_allocates_nothing(start):
    engine = tensorkiln.build(decoder(start), device="cuda", precision="fp16", optimization_level=0)
    state = engine.state(max_length=64)
    names = [spec.name for spec in engine.inputs]
    for past in range(60):
        if past == 33:
            calls()
        engine.run(step_inputs(names, [1], past), state=state)
    log = calls()
    assert not named("add_node", log) and not named("allocate", log)
    assert len(named("launch", log)) <= 27 * (engine.segments[0].layer_count + 1)


def test_a_condition_that_the_gpu_computes_is_not_waited_for():
    branches = """peak = ReduceMax<keepdims = 0>(x)  flag = Greater(peak, limit)
        y = If(flag) <then_branch = a () => (float[n, 64] p) { p = MatMul(x, w) },
                      else_branch = b () => (float[n, 64] q) { q = Tanh(x) }>"""
    engine = build(branches, limit=np.float32(1))
    calls()
    for _ in range(3):
        engine.run([X])
    log = calls()
    assert named("add_conditional", log) == [(0,), (0,)]
    assert not named("synchronize", log) and not named("synchronize_event", log)


@pytest.mark.parametrize("in_context", [False, True])
def test_threads_on_their_own_default_streams_take_turns_with_activations(in_context):
    engine = build()
    context = engine.context(PER_THREAD)
    context.bind("x", X)
    calls()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread in (first, second) * 3:
            thread.submit(context.enqueue if in_context else lambda: engine.run([X], stream=PER_THREAD)).result()
    assert_one_after_another(calls())


def test_a_dropped_result_is_reused_only_in_its_own_stream():
    engine = build()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread, allocates in ((first, True), (first, False), (second, True)):
            calls()
            thread.submit(lambda: bool(engine.run([X], stream=PER_THREAD))).result()
            assert bool(named("allocate", calls())) == allocates


@pytest.mark.parametrize(("asked", "waiting"), [(OTHER, OTHER), (None, 1), (-1, None)])
def test_a_result_is_made_ready_for_the_stream_that_takes_it(asked, waiting):
    engine = build()
    calls()
    engine.run([X], stream=SIDE)["y"].__dlpack__(stream=asked)
    seen = launches_seen(calls())
    assert [stream for stream in seen if stream != SIDE and seen[stream] == seen[SIDE]] == [waiting] * (asked != -1)


@pytest.mark.parametrize("array", [normal(64, 4096).T, normal(8192, 64)[::2], normal(4096, 64).astype(np.float16)])
def test_an_input_of_other_strides_or_a_narrower_type_stays_on_the_device(array):
    engine = build()
    calls()
    engine.run([OnGpu(array)])
    log = calls()
    assert len(named("launch", log)) == len(engine.layers) + 1
    assert not named("copy", log) + named("synchronize_event", log)


def test_a_wider_input_sends_only_its_verdict_to_the_host():
    engine = build()
    calls()
    engine.run([OnGpu(np.zeros((4096, 64)))])
    assert {size for _, _, size in named("copy", calls())} == {4}


def test_a_captured_run_has_memory_of_its_own_that_lives_as_long_as_the_graph():
    gc.collect()
    before, engines = driver.stand_in_used_bytes(), [build()]
    engines[0].run([X], stream=SIDE)
    calls()
    with captured(lambda: engines[0].run([OnGpu(normal(64, 8).T)], stream=SIDE)) as allocated:
        assert len(allocated) == 3  # The converted input, the result and the activations.
        engines.clear()
        assert not {address for address, _, _ in allocated} & {address for (address,) in named("free", calls())}
        assert driver.stand_in_used_bytes() >= before + 64 * 64 * 4 + sum(size for _, size, _ in allocated)
    deadline = time.monotonic() + 10
    while driver.stand_in_used_bytes() > before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert driver.stand_in_used_bytes() <= before


def test_a_captured_graph_sees_every_refit_of_an_engine_that_is_replaced():
    calls()
    engine = build(LAYERS + "  z = Identity(anchors)", ", float[16] z", anchors=normal(16))
    uploads = named("copy", calls())
    with captured(lambda: engine.run([X], stream=SIDE)):
        for seed in (1, 2):
            engine.refit({"anchors": normal(16, seed=seed)})
            assert device_holds(normal(16, seed=seed), uploads)
            np.testing.assert_array_equal(engine.run([X.array])["z"], normal(16, seed=seed))


def capturing_a_lookup(through):
    """Gives an engine that a refit replaces, what the caller holds to run it, and a capture of one run."""
    text = "g (int64[2] i) => (float[2, 64] y, float[16] z) { y = Gather(w, i)  z = Identity(anchors) }"
    engine = tensorkiln.build(parse(text, w=normal(64, 64), anchors=normal(16)), device="cuda", optimization_level=0)
    ids = OnGpu(np.array([1, 2]))
    contexts = [engine.context(SIDE)] if through == "context" else []
    for context in contexts:
        context.bind("i", ids)
    driver.stand_in_watch_next_launch()
    return engine, contexts, captured(lambda: contexts[0].enqueue() if contexts else engine.run([ids], stream=SIDE))


@pytest.mark.parametrize("through", ["engine", "context"])
def test_a_fault_in_a_replay_of_the_callers_graph_is_raised_also_after_a_refit(through):
    engine, contexts, graph = capturing_a_lookup(through)

    def assert_raised_once(by):
        driver.stand_in_report_fault(INDEX_FAULT)
        with pytest.raises(ValueError, match=r"Gather.*out of range"):
            by.synchronize()
        by.synchronize()

    with graph:
        assert_raised_once(contexts[0] if contexts else engine)
        engine.refit({"anchors": normal(16, seed=1)})
        contexts[0].enqueue() if contexts else engine.run([np.array([1, 2])])
        assert_raised_once(contexts[0] if contexts else engine)
        contexts.clear()
        assert_raised_once(engine)


def test_a_fault_that_nobody_asks_for_is_printed_in_the_end(capfd):
    engine, _, graph = capturing_a_lookup("engine")
    with graph:
        driver.stand_in_report_fault(INDEX_FAULT)
    del engine, graph
    gc.collect()
    assert "out of range" in capfd.readouterr().err


def test_inputs_on_the_gpu_are_checked_for_faintness_with_no_wait():
    model = parse(f"g (float[n, 64] x) => (float[n, 64] y) {{ {LAYERS} }}", w=normal(64, 64))
    engine = tensorkiln.build(model, device="cuda", precision="fp16", optimization_level=0)
    faint = normal(8, 64) * np.float32(1e-8)
    for _ in range(2):
        engine.run([X])
    calls()
    for _ in range(8):
        engine.run([X])
    log = calls()
    assert len(named("launch", log)) == 16 and not named("copy", log) + named("synchronize_event", log)
    with pytest.raises(ValueError, match="too small for FP16"):
        engine.run([faint])


def test_a_refit_cannot_outgrow_the_faintness_check_of_a_captured_graph():
    weights = normal(64, 64)
    model = parse(f"g (float[n, 64] x) => (float[n, 64] y) {{ {LAYERS} }}", w=weights / 64)
    engine = tensorkiln.build(model, device="cuda", precision="fp16", optimization_level=0)
    engine.refit({"w": weights})
    with captured(lambda: engine.run([X], stream=SIDE)):
        engine.refit({"w": -weights})
        with pytest.raises(ValueError, match="destroy that graph"):
            engine.refit({"w": weights / 64})
    engine.refit({"w": weights / 64})


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_refit_waits_until_the_driver_reports_a_destroyed_graph(precision):
    weights = normal(64, 64)
    model = parse(f"g (float[n, 64] x) => (float[n, 64] y) {{ {LAYERS} }}", w=weights / 64)
    ranges = {"calibration": [normal(8, 64), normal(8, 64, seed=1)]} if precision == "int8" else {}
    engine = tensorkiln.build(model, device="cuda", precision=precision, optimization_level=0, **ranges)
    engine.refit({"w": weights}, **ranges)
    before = engine.serialize()
    with ExitStack() as graph:
        graph.enter_context(captured(lambda: engine.run([X], stream=SIDE)))
        with pytest.raises(ValueError, match="destroy that graph"):
            engine.refit({"w": weights / 64}, **ranges)
        late_report = Timer(0.2, graph.close)
        late_report.start()
        engine.refit({"w": weights / 64}, **ranges)
        late_report.join()
    assert engine.serialize() != before


def test_the_current_device_is_the_default():
    saved = build().serialize()

    def on_the_second_gpu():
        driver.stand_in_set_device(1)
        calls()
        engines = build(), build(device="auto"), tensorkiln.load(saved), tensorkiln.load(saved, device="cuda")
        assert {device for _, _, device in named("allocate", calls())} == {1}
        return {engine.device for engine in engines}, build(device="cuda:0").device

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(on_the_second_gpu).result() == ({"cuda:1"}, "cuda:0")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("taps", "stride"), [(400, 160), (200, 160), (48_000, 4000)])
def test_sizes_that_we_choose_suit_a_model_that_needs_long_inputs(taps, stride, precision):
    model = parse(
        f"""g (float[1, 1, samples] x) => (float[1, 4, frames] y) {{
            a = Conv<strides = [{stride}]>(x, w)  b = Mul(a, a)  y = MatMul(bank, b)
        }}""",
        w=normal(8, 1, taps),
        bank=normal(4, 8),
    )
    engine = tensorkiln.build(model, device="cuda", precision=precision, optimization_level=0)
    assert engine.inputs[0].opt[2] >= taps
    assert engine.run([np.zeros((1, 1, taps + stride), np.float32)])["y"].shape == (1, 4, 2)


def test_sizes_that_we_choose_need_not_fit_in_memory():
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=0 * normal(64, 64))
    size = tensorkiln.Input("x", min=(1 << 22, 64), max=(1 << 23, 64))
    assert tensorkiln.build(model, device="cuda", inputs=[size], optimization_level=1).device == "cuda:0"
