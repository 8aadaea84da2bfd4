"""Engines in a forked child, as under Gunicorn or multiprocessing."""

import contextlib
import logging
import multiprocessing
import threading

import numpy as np
import pytest
from onnx_models import normal, parse

import tensorkiln

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

X, W = normal(64, 256), normal(256, 256) / 16
PRODUCT = X @ W  # Here, since the BLAS library need not survive a fork.


def build(device="cpu", **settings):
    model = parse("g (float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=W)
    return tensorkiln.build(model, device=device, threads=3, optimization_level=1, **settings)


def assert_right(engine, factor=1):
    np.testing.assert_allclose(engine.run([X])["y"], factor * PRODUCT, atol=1e-4)


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@contextlib.contextmanager
def held_midway(work, caplog):
    """Has another thread stand still inside `work`, at its first message."""
    arrived, released = threading.Event(), threading.Event()
    thread = threading.Thread(target=work)

    def hold(record):
        if threading.current_thread() is thread:
            arrived.set()
            released.wait()

    with caplog.at_level(logging.DEBUG, "tensorkiln"):
        logging.getLogger("tensorkiln").addFilter(hold)
        thread.start()
        try:
            assert arrived.wait(60)
            yield
        finally:
            released.set()
            thread.join()
            logging.getLogger("tensorkiln").removeFilter(hold)


def test_a_child_runs_builds_saves_and_frees(tmp_path):
    engines, y = [build()], np.empty_like(X)
    contexts = [engines[0].context()]
    contexts[0].bind("x", X)
    contexts[0].bind("y", y)
    contexts[0].enqueue()
    assert_right(engines[0])

    def work():
        y[...] = 0
        contexts.pop().enqueue()
        np.testing.assert_allclose(y, PRODUCT, atol=1e-4)
        assert_right(engines[0])
        in_child(lambda: assert_right(engines[0]))
        engines.clear()
        build().save(tmp_path / "child.kiln")
        assert_right(tensorkiln.load(tmp_path / "child.kiln"))

    in_child(work)
    assert_right(engines[0])


def test_a_fork_while_other_threads_run():
    engine, done = build(), threading.Event()

    def keep_running():
        while not done.is_set():
            engine.run([X])

    threads = [threading.Thread(target=keep_running) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(8):
            in_child(lambda: assert_right(engine))
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_a_fork_in_the_middle_of_a_refit(caplog):
    engine = build()

    def work():
        assert_right(engine)
        engine.refit({"w": -W})
        assert_right(engine, -1)

    with held_midway(lambda: engine.refit({"w": 2 * W}), caplog):
        in_child(work)
    assert_right(engine, 2)


def test_a_fork_in_the_middle_of_live_calibration_is_an_error(caplog):
    engine = build(precision="int8", calibration="live")
    assert_right(engine)
    in_child(engine.finish_calibration)

    def work():
        with pytest.raises(tensorkiln.Error, match="forked while another thread was calibrating"):
            engine.run([X])

    with held_midway(engine.finish_calibration, caplog):
        in_child(work)
    assert not engine.calibrating


def test_the_gpu_in_a_child_is_an_error(cuda):
    engines = [build(cuda)]
    contexts, saved = [engines[0].context()], engines[0].serialize()
    contexts[0].bind("x", X)
    contexts[0].enqueue()
    assert_right(engines[0])

    def work():
        for use in (
            lambda: engines[0].run([X]),
            contexts[0].enqueue,
            lambda: build(cuda),
            lambda: tensorkiln.load(saved),
        ):
            with pytest.raises(tensorkiln.Error, match="forked after CUDA started"):
                use()
        del use
        contexts.clear()
        engines.clear()
        assert_right(tensorkiln.load(saved, device="cpu"))

    in_child(work)
    assert_right(engines[0])
