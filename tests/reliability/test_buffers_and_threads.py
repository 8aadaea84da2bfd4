"""Buffers that may not be written or that move, contexts and helpers that are shared, and runs that must stop."""

import os
import signal
import threading

import numpy as np
import pytest
from onnx_models import normal, parse

import tensorkiln

RELU = parse("g (float[n] x) => (float[n] y) { y = Relu(x) }")
ENDLESS = parse(
    """g (float[256, 256] x) => (float[256, 256] y) <bool go = {1}> {
        y = Loop("", go, x) <body = body (int64 i, bool on, float[256, 256] a) => (bool still, float[256, 256] b) {
            still = Identity(on)  b = MatMul(a, x)
        }>
    }"""
)


class Foreign:
    """An array that is known only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_a_read_only_buffer_may_be_an_input_but_not_an_output():
    context, frozen = tensorkiln.build(RELU, device="cpu").context(), np.frombuffer(bytes(16), np.float32)
    context.bind("x", Foreign(frozen))
    with pytest.raises(ValueError, match="read-only"):
        context.bind("y", Foreign(frozen))


def test_a_numpy_buffer_is_followed_when_it_is_resized_or_frozen():
    context, x, y = tensorkiln.build(RELU, device="cpu").context(), normal(4).copy(), np.zeros(4, np.float32)
    context.bind("x", x)
    context.bind("y", y)
    for array in (x, y):
        array.resize(1 << 20, refcheck=False)
    x[:] = normal(1 << 20)
    context.enqueue()
    np.testing.assert_array_equal(y, np.maximum(x, 0))
    y.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        context.enqueue()


def test_a_buffer_that_moves_is_followed():
    context, x, y = tensorkiln.build(RELU, device="cpu").context(), Foreign(normal(4)), Foreign(normal(4))
    context.bind("x", x)
    context.bind("y", y)
    context.enqueue()
    x.array, y.array = normal(6, seed=1), normal(6, seed=2)
    context.enqueue()
    np.testing.assert_array_equal(y.array, np.maximum(x.array, 0))


@pytest.mark.parametrize("through", ["engine", "context", "loaded"])
def test_a_signal_stops_a_loop(through):
    engine, x = tensorkiln.build(ENDLESS, device="cpu"), np.eye(256, dtype=np.float32)
    engine = tensorkiln.load(engine.serialize()) if through == "loaded" else engine
    context = engine.context()
    context.bind("x", x)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            context.enqueue() if through == "context" else engine.run([x])


def test_a_context_that_is_running_refuses_other_calls():
    context, x = tensorkiln.build(ENDLESS, device="cpu").context(), np.eye(256, dtype=np.float32)
    context.bind("x", x)
    refusals = []

    def intrude():
        try:
            started.wait()
            for call in (context.synchronize, lambda: context.bind("x", x), lambda: context.output_shape("y")):
                with pytest.raises(ValueError, match="another thread") as refusal:
                    call()
                refusals.append(refusal)
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    started = threading.Event()
    # The handler runs only once the loop polls for signals, and so while the context is in use.
    previous = signal.signal(signal.SIGUSR1, lambda *_: started.set())
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    threading.Thread(target=intrude).start()
    with pytest.raises(KeyboardInterrupt):
        context.enqueue()
    signal.signal(signal.SIGUSR1, previous)
    assert len(refusals) == 3


def test_engines_share_their_helper_threads():
    model = parse("g (float[256, 128] x) => (float[256, 128] y) { y = MatMul(x, w) }", w=normal(128, 128))
    saved, before = tensorkiln.build(model, device="cpu").serialize(), len(os.listdir("/proc/self/task"))
    engines = [tensorkiln.load(saved, threads=3) for _ in range(20)]
    for engine in engines:
        engine.run([normal(256, 128)])
    assert len(os.listdir("/proc/self/task")) <= before + 2
