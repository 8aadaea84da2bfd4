"""FP16's range: a build keeps wide what would leave it, and a run refuses what still does."""

import numpy as np
import pytest
from onnx_models import normal, parse
from small_nets import Net, answer, build, error, half, precision_of, right_answer

import tensorkiln


def grow_and_shrink(net, x, gain):
    large = net.MatMul(net.Tanh(net.dense(x, 32, 32, name="before")), net.normal(32, 32, scale=gain), name="grow")
    small = net.MatMul(net.Relu(large, name="hot"), net.normal(32, 32, scale=0.1 / gain), name="shrink")
    return net.dense(net.Tanh(net.dense(small, 32, 32)), 32, 8, name="after")


@pytest.mark.parametrize("gain", [1e4, 1e-7])
def test_made_up_inputs_find_tensors_beyond_the_range(device, gain, caplog):
    net = Net()
    model = net.model(grow_and_shrink(net, net.input("x", ["n", 32]), gain))
    engine = half(model, device)
    assert error(engine, model, normal(8, 32)) < 5e-3
    assert [precision_of(engine, name) for name in ("before", "shrink", "after")] == ["fp16", "fp32", "fp16"]
    assert "'hot:out'" in caplog.text


def test_made_up_tokens_come_from_across_the_table(device):
    net = Net()
    table = net.normal(500, 32)
    table[2:] *= 3000
    large = net.MatMul(net.Gather(table, net.input("ids", ["n", "tokens"], np.int64)), net.normal(32, 32, scale=4))
    model = net.model(net.MatMul(net.Relu(large), net.normal(32, 8, scale=1e-3)))
    assert error(half(model, device), model, np.arange(500).reshape(4, -1)) < 5e-3


def test_a_loop_is_probed_too(device):
    model = parse(
        """g (float[2, 32] x) => (float[2, 32] y) {
            y = Loop(trips, "", x) <body = step (int64 i, bool c, float[2, 32] v) => (bool d, float[2, 32] w) {
                d = Identity(c)  large = MatMul(v, up)  small = MatMul(large, down)  w = Tanh(small)
            }>
        }""",
        trips=np.int64(70),
        up=normal(32, 32) * 1e4,
        down=normal(32, 32, seed=1) * 1e-6,
    )
    x = normal(2, 32)
    assert np.isfinite(answer(half(model, device), x)).all()


def test_weights_too_small_for_fp16_stay_wide(device, caplog):
    net = Net()
    model = net.model(net.MatMul(net.input("x", ["n", 32]), net.normal(32, 8, scale=1e-8)))
    assert error(build(model, device, precision="fp16"), model, normal(4, 32)) < 5e-3
    assert "too small for FP16" in caplog.text


def test_small_weights_of_a_large_feature_stay_wide_behind_a_concat(device):
    net = Net()
    features = net.Concat(net.input("large", ["n", 2]), net.input("small", ["n", 2]), axis=1)
    model = net.model(net.MatMul(features, np.concatenate([net.normal(2, 8, scale=3e-8), net.normal(2, 8)])))
    assert error(half(model, device), model, normal(4, 2) * 1e4, normal(4, 2, seed=1) * 1e-3) < 5e-3


def test_a_dead_channel_widens_nothing():
    net = Net()
    weights = net.normal(32, 32, scale=0.2)
    weights[:, 3] *= 1e-9
    x = net.Relu(net.dense(net.input("x", ["n", 32]), 32, 32))
    model = net.model(net.dense(net.Relu(net.MatMul(x, weights, name="pruned")), 32, 8))
    assert precision_of(half(model), "pruned") == "fp16"


OVERFLOWS = {
    "product": lambda net, x: net.MatMul(x, np.full((64, 64), 0.25), name="culprit"),
    "rectified product": lambda net, x: net.Relu(net.MatMul(x, np.full((64, 64), 0.25), name="culprit")),
    "negative product": lambda net, x: net.MatMul(x, np.full((64, 64), -0.25), name="culprit"),
    "scaling": lambda net, x: net.Mul(net.Concat(x, x, axis=0), 16.0, name="culprit"),
}


@pytest.mark.parametrize("kind", OVERFLOWS)
@pytest.mark.parametrize("rows", [1, 300])
def test_an_overflow_at_run_time_names_the_layer_and_a_remedy_that_works(device, kind, rows):
    net = Net()
    x = net.MatMul(net.input("x", ["n", 64]), np.eye(64))
    model = net.model(net.MatMul(OVERFLOWS[kind](net, x), net.normal(64, 8, scale=1e-2)))
    engine, usual = half(model, device), normal(rows, 64)
    large = usual.copy()
    large[-1] = 5000
    with pytest.raises(ValueError, match=r"overflows.*`validation`") as refusal:
        engine.run([large])
    assert "culprit" in str(refusal.value)
    assert error(engine, model, usual) < 1e-2
    assert error(half(model, device, validation=[large]), model, large) < 1e-2


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_what_a_relu_removes_or_the_model_is_given_is_no_overflow(device, precision):
    net = Net()
    model = net.model(net.dense(net.Relu(net.MatMul(net.input("x", ["n", 64]), np.full((64, 64), 0.25))), 64, 8))
    x = normal(4, 64)
    x[0], x[1, 5], x[2, 9] = -5000, np.nan, -np.inf
    np.testing.assert_allclose(
        answer(half(model, device, precision), x)[[0, 2]], right_answer(model, x)[[0, 2]], atol=1e-2
    )


def test_a_model_in_float16_overflows_as_it_says(device):
    model = parse("g (float16[n] x) => (float16[n] y) { y = Add(x, x) }")
    assert np.isinf(tensorkiln.build(model, device=device).run([np.float16([6e4])])["y"]).all()
