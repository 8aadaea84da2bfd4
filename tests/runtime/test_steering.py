"""Conditions that depend on data, with shapes that do not: a GPU steers these by itself."""

import numpy as np
import pytest
from onnx_models import assert_matches_on, normal, parse

BRANCHES = """g (float[n, 64] x) => (float[n, 64] y, float[n, 64] z) {
    mean = ReduceMean<keepdims = 0>(x)  flag = Greater(mean, zero)
    chosen, z = If(flag) <
        then_branch = a () => (float[n, 64] p, float[n, 64] same) { p = MatMul(x, w)  same = Identity(x) },
        else_branch = b () => (float[n, 64] q, float[n, 64] r) { q = Tanh(x)  r = MatMul(q, w) }>
    y = Abs(chosen)
}"""
UNTIL_SMALL = """g (float[n, 5] x, int64 most) => (float[] last, float[] other, float[] all, int64[] turns) {
    zeros = Sub(x, x)
    last, other, all, turns = Loop(most, yes, x, zeros) <
        body = b (int64 i, bool going, float[n, 5] now, float[n, 5] before)
            => (bool more, float[n, 5] next, float[n, 5] old, float[n, 5] row, int64 turn) {
            next = Mul(now, decay)  old = Identity(now)  row = Sub(next, before)  turn = Identity(i)
            peak = ReduceMax<keepdims = 0>(next)  more = Greater(peak, one)
        }>
}"""


def test_an_if_takes_either_branch_from_run_to_run(device):
    feeds = [[normal(rows, 64) + shift] for rows, shift in [(3, 1), (3, -1), (3, 1), (20, -1), (20, 1), (3, -1)]]
    assert_matches_on(device, parse(BRANCHES, w=normal(64, 64) / 8, zero=np.float32(0)), *feeds, optimization_level=0)


def test_a_branch_that_is_not_taken_may_be_wrong(device):
    text = """g (float[n] x, int64[1] at) => (float[1] y) {
        size = Shape(x)  flag = Less(at, size)
        y = If(flag) <then_branch = a () => (float[1] p) { p = Gather(x, at) },
                      else_branch = b () => (float[1] q) { q = ReduceMax(x) }>
    }"""
    assert_matches_on(device, parse(text), *([normal(4), np.int64([at])] for at in (9, 2, 4)), optimization_level=0)


@pytest.mark.parametrize("most", [1, 64, 70, 1000])
def test_a_loop_ends_on_its_condition_or_its_count(device, most):
    model = parse(UNTIL_SMALL, decay=np.float32(0.97), one=np.float32(1), yes=np.array(True))
    feeds = [[np.abs(normal(rows, 5)) * scale, np.array(most)] for rows, scale in [(3, 90), (3, 0.1), (3, 2), (7, 90)]]
    assert_matches_on(device, model, *feeds, optimization_level=0)
