"""`fallback="paddle"`, in an environment that has Paddle: version 3 writes PIR, and version 2 a legacy program."""

import os
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln

paddle = pytest.importorskip("paddle", reason="needs Paddle: run make test-frameworks")


class Network(paddle.nn.Layer):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle = paddle.nn.Linear(4, 4), middle

    def forward(self, x):
        return [result * 2 for result in self.middle(self.first(x), self.first.weight)]


def several_kinds(x, weight):
    """A list of operands, two results of two types, and a size that data decide."""
    values, places = paddle.kthvalue(paddle.digamma(x.abs() + 1), 2, axis=1)
    return values, places, paddle.linalg.multi_dot([x, weight, weight]), paddle.unique(places)


def saved(middle, folder):
    paddle.seed(0)
    network, spec = Network(middle), paddle.static.InputSpec([None, 4], name="x")
    network.eval()
    feeds = [np.random.default_rng(rows).standard_normal((rows, 4)).astype(np.float32) for rows in (1, 5, 9)]
    expected = [[result.numpy() for result in network(paddle.to_tensor(x))] for x in feeds]
    paddle.jit.save(paddle.jit.to_static(network, input_spec=[spec], full_graph=True), str(folder / "model"))
    return feeds, expected


def check(folder, feeds, expected, **settings):
    """Returns the ops that Paddle ran."""
    engine = tensorkiln.build(folder / "model", fallback="paddle", optimization_level=0, **settings)
    engine = tensorkiln.load(engine.serialize())
    with ThreadPoolExecutor(2) as pool:
        for results, wanted in zip(list(pool.map(lambda x: engine.run([x]), feeds)), expected, strict=True):
            for actual, each in zip(results.values(), wanted, strict=True):
                np.testing.assert_allclose(actual, each, rtol=1e-4, atol=1e-5)
                assert (actual.dtype, actual.shape) == (each.dtype, each.shape)
    return {layer.op for layer in engine.layers if layer.device == "paddle"}


def test_unknown_ops(tmp_path):
    assert check(tmp_path, *saved(several_kinds, tmp_path)) >= {"digamma", "kthvalue", "multi_dot", "unique"}
    with pytest.raises(tensorkiln.InvalidError, match="digamma"):
        tensorkiln.build(tmp_path / "model")


def test_excluded_ops_with_lists_and_operands_left_out(tmp_path):
    def middle(x, weight):
        return paddle.split(paddle.nn.functional.layer_norm(paddle.concat([x]), [4]), 2, axis=1)

    left = check(tmp_path, *saved(middle, tmp_path), exclude=["layer_norm*", "concat*", "split*"])
    assert {"layer_norm", "concat"} < left


@pytest.mark.skipif("KILN_PADDLE2_PYTHON" not in os.environ, reason="needs Paddle 2 too: run make test-frameworks")
def test_a_legacy_program_runs_on_this_paddle(tmp_path):
    program = "import sys, pathlib, pickle, test_paddle_fallback as t; folder = pathlib.Path(sys.argv[1])\n"
    program += "(folder / 'case').write_bytes(pickle.dumps(t.saved(t.several_kinds, folder)))"
    subprocess.run(
        [os.environ["KILN_PADDLE2_PYTHON"], "-c", program, tmp_path], cwd=os.path.dirname(__file__), check=True
    )
    assert "kthvalue" in check(tmp_path, *pickle.loads((tmp_path / "case").read_bytes()))


def test_a_refusal_names_the_fallback(tmp_path):
    saved(several_kinds, tmp_path)
    with pytest.raises(tensorkiln.Error, match='fallback="paddle"'):
        tensorkiln.build(tmp_path / "model")


def test_complex_numbers_are_refused(tmp_path):
    saved(lambda x, _: [paddle.fft.fft(x).abs()], tmp_path)
    with pytest.raises(tensorkiln.Error, match=r"complex numbers|is not supported"):
        tensorkiln.build(tmp_path / "model", fallback="paddle")


def test_a_squeeze_of_an_open_axis_is_refused_with_a_remedy_that_works(tmp_path):
    feeds, expected = saved(lambda x, _: [paddle.squeeze(x, 0)], tmp_path)
    with pytest.raises(tensorkiln.Error, match="fix the size in `inputs`"):
        tensorkiln.build(tmp_path / "model").run([feeds[1]])
    check(tmp_path, feeds[1:2], expected[1:2], inputs=[tensorkiln.Input(shape=feeds[1].shape)])
