"""Inputs so small that FP16 loses them: the answer is right, or the run is refused with a remedy that works."""

import numpy as np
import pytest
from onnx_models import normal, parse
from small_nets import Net, answer, build, error, half

import tensorkiln

REFUSAL = r"'x'.* too small for FP16.*`validation`"


def unbiased(net, x, gain=1.0):
    hidden = net.Relu(net.MatMul(x, net.normal(64, 64, scale=gain / 8)))
    return net.MatMul(hidden, net.normal(64, 64, scale=1 / 8 / gain))


def model_of(layers):
    net = Net()
    return net.model(layers(net, net.input("x", ["n", 64])))


def normalised(net, x):
    features = unbiased(net, x)
    return net.dense(net.Div(features, net.ReduceL2(features, axes=[1])), 64, 8)


MODELS = {
    "unbiased": unbiased,
    "shrinking": lambda net, x: unbiased(net, x, 1e-3),
    "scaled first": lambda net, x: unbiased(net, net.Mul(net.Tanh(x), 1000.0)),
    "normalised": normalised,
    "gated": lambda net, x: net.MatMul(net.Mul(unbiased(net, x), unbiased(net, x)), net.normal(64, 8)),
    "biased": lambda net, x: net.dense(net.Relu(net.dense(x, 64, 64)), 64, 8),
}


@pytest.mark.parametrize("kind", MODELS)
def test_every_magnitude_is_answered_rightly_or_refused(device, kind):
    model = model_of(MODELS[kind])
    engine = tensorkiln.load(half(model, device).serialize())
    assert error(engine, model, normal(16, 64)) < 5e-3
    for power in range(1, 13):
        x = normal(16, 64) * np.float32(10.0**-power)
        try:
            assert error(engine, model, x) < 2e-2, power
        except tensorkiln.InvalidError as refusal:
            assert kind != "biased" and "too small for FP16" in str(refusal)


@pytest.mark.parametrize("kind", ["unbiased", "shrinking", "normalised"])
def test_the_remedies_work(device, kind):
    model, x = model_of(MODELS[kind]), normal(16, 64) * np.float32(1e-8)
    with pytest.raises(ValueError, match=REFUSAL):
        half(model, device).run([x])
    assert error(half(model, device, validation=[x]), model, x) < 5e-3
    assert error(half(model, device, "bf16"), model, x) < 2e-2


def test_a_cpu_that_computes_in_fp32_refuses_nothing():
    model, x = model_of(unbiased), normal(16, 64) * np.float32(1e-8)
    assert error(build(model, precision="fp16"), model, x) < 5e-3


def test_zeros_and_small_parts_of_an_input_are_ordinary(device):
    model = model_of(unbiased)
    engine, x = half(model, device), normal(16, 64)
    x[:4], x[4:8], x[9, 3] = 0, 1e-8, 1e-12
    assert error(engine, model, x) < 5e-3
    assert not answer(engine, 0 * x).any()
    assert answer(engine, x[:0]).size == 0


def test_a_faint_sample_among_others_is_refused_where_a_norm_would_magnify_it(device):
    model = model_of(normalised)
    engine, x = half(model, device), normal(16, 64)
    x[11] *= 1e-8
    with pytest.raises(ValueError, match="sample 11 of the input " + REFUSAL):
        engine.run([x])


def test_so_is_a_faint_token(device):
    model = parse(
        "g (float[n, 4, 64] x) => (float[] y) { h = MatMul(x, w)  y = LayerNormalization<epsilon = 1e-12>(h, g) }",
        w=normal(64, 64) / 8,
        g=np.ones(64, np.float32),
    )
    x = normal(8, 4, 64)
    assert error(half(model, device), model, x) < 5e-3
    x[2, 3] *= 1e-8
    with pytest.raises(ValueError, match=r"vector 11 .* of the input " + REFUSAL):
        half(model, device).run([x])
    assert error(half(model, device, validation=[normal(8, 4, 64) * np.float32(1e-8)]), model, x) < 5e-3


@pytest.mark.parametrize("level", [3e-5, 1e-6, 1e-9])
def test_near_silence_is_no_error_where_a_bias_follows(device, level):
    net = Net()
    frames = net.Conv(net.input("x", ["n", 1, 400]), net.normal(16, 1, 10, scale=0.3), strides=[5])
    scaled = net.InstanceNormalization(frames, np.ones(16), net.normal(16, scale=0.3))
    model = net.model(net.Conv(net.Relu(scaled), net.normal(8, 16, 3, scale=0.2)))
    assert error(half(model, device), model, normal(2, 1, 400) * np.float32(level)) < 5e-3


def test_inputs_that_are_added_are_refused_only_if_all_are_faint(device):
    net = Net()
    model = net.model(unbiased(net, net.Add(net.input("x", ["n", 64]), net.input("other", ["n", 64]))))
    engine, x = half(model, device), normal(16, 64)
    faint = x * np.float32(1e-8)
    assert error(engine, model, faint, x) < 5e-3
    with pytest.raises(ValueError, match=REFUSAL):
        engine.run([faint, 0 * x])


def test_a_factor_is_refused_by_itself(device):
    model = parse("g (float[n, 64] x, float[64, 64] w) => (float[n, 64] y) { y = MatMul(x, w) }")
    with pytest.raises(ValueError, match=REFUSAL):
        half(model, device).run([normal(16, 64) * np.float32(1e-8), normal(64, 64)])


@pytest.mark.parametrize("shrink", ["weights", "factor", "two layers"])
def test_small_tensors_stay_wide_behind_an_op_that_no_probe_runs(device, shrink):
    def layers(net, x):
        x = net.Neg(x, name="foreign")
        tiny = x
        for scale in {"weights": [1e-8], "factor": [], "two layers": [1e-4, 1e-4]}[shrink]:
            tiny = net.Relu(net.MatMul(tiny, net.normal(64, 64, scale=scale)))
        tiny = net.Mul(tiny, 1e-7) if shrink == "factor" else tiny
        return unbiased(net, tiny)

    model, x = model_of(layers), normal(16, 64)
    assert error(half(model, device, fallback="onnxruntime", exclude=["foreign"]), model, x) < 5e-3


@pytest.mark.parametrize("kind", ["unbiased", "normalised"])
@pytest.mark.parametrize("place", ["first", "last"])
def test_faint_inputs_are_refused_around_an_op_that_no_trial_runs(device, kind, place):
    def layers(net, x):
        if place == "first":
            return MODELS[kind](net, net.Neg(x, name="foreign"))
        return net.Neg(MODELS[kind](net, x), name="foreign")

    model, x = model_of(layers), normal(16, 64) * np.float32(1e-8)
    settings = {"fallback": "onnxruntime", "exclude": ["foreign"]}
    with pytest.raises(ValueError, match=REFUSAL):
        half(model, device, **settings).run([x])
    assert error(half(model, device, validation=[x], **settings), model, x) < 5e-3


def test_a_bias_behind_such_an_op_lets_faint_inputs_pass(device):
    model = model_of(lambda net, x: MODELS["biased"](net, net.Neg(x, name="foreign")))
    engine = half(model, device, fallback="onnxruntime", exclude=["foreign"])
    assert error(engine, model, normal(16, 64) * np.float32(1e-8)) < 5e-3


def looping(bias):
    """Only the data ends the loop."""
    return parse(
        """g (float[n, 64] x, int64 steps) => (float[n, 64] y) {
            y = Loop("", yes, x) <body = step (int64 i, bool on, float[n, 64] h) => (bool more, float[n, 64] next) {
                sums = MatMul(h, w)  shifted = Add(sums, bias)  next = Relu(shifted)  more = Less(i, steps)
            }>
        }""",
        w=normal(64, 64) / 6,
        bias=normal(64, seed=1) * bias,
        yes=np.array(True),
    )


def test_faint_inputs_are_refused_in_a_loop_unless_it_adds_a_bias(device):
    x, steps = normal(16, 64) * np.float32(1e-8), np.array(2)
    with pytest.raises(ValueError, match=REFUSAL):
        half(looping(0), device).run([x, steps])
    assert error(half(looping(0), device, validation=[{"x": x, "steps": steps}]), looping(0), x, steps) < 5e-3
    assert error(half(looping(1), device), looping(1), x, steps) < 5e-3


def test_a_refit_finds_the_limit_of_the_new_weights(device):
    def dense(bias):
        net = Net()
        sums = net.MatMul(net.input("x", ["n", 64]), net.normal(64, 64, scale=1 / 8))
        hidden = net.Relu(net.Add(sums, net.normal(64, scale=bias)))
        return net.weights, net.model(net.MatMul(hidden, net.normal(64, 8)))

    (weights, model), x = dense(1), normal(16, 64) * np.float32(1e-8)
    engine = half(model, device)
    engine.refit(dense(0)[0])
    with pytest.raises(ValueError, match=REFUSAL):
        engine.run([x])
    engine.refit(weights)
    assert error(engine, model, x) < 5e-3


def too_large_to_try(scale):
    """The branch that is never taken has 5e11 multiplications."""
    return parse(
        """g (float[1, 32] x) => (float[1, 32] y, float z) {
            sums = MatMul(x, first)  hidden = Relu(sums)  y = MatMul(hidden, second)
            peak = ReduceMax<keepdims = 0>(x)  is_huge = Greater(peak, limit)
            z = If(is_huge) <
                then_branch = heavy () => (float a) {
                    square = Tile(x, tiles)  product = MatMul(square, square)  a = ReduceMax<keepdims = 0>(product)
                },
                else_branch = light () => (float b) { b = Neg(peak) }>
        }""",
        first=normal(32, 32) * scale,
        second=normal(32, 32, seed=1),
        limit=np.float32(1e4),
        tiles=np.array([8192, 256]),
    )


def test_small_weights_stay_wide_in_a_model_that_is_too_large_to_probe():
    model = too_large_to_try(1e-9)
    assert error(half(model), model, normal(1, 32)) < 5e-3


def test_a_model_that_is_too_large_to_try_refuses_faint_inputs_too():
    model, x = too_large_to_try(1), normal(1, 32) * np.float32(1e-8)
    with pytest.raises(ValueError, match=REFUSAL):
        half(model).run([x])
    assert error(half(model, validation=[x]), model, x) < 5e-3


def test_a_refit_is_refused_if_its_weights_make_a_tensor_vanish(device):
    def chain(scale):
        net = Net()
        x = net.input("x", ["n", 64])
        for _ in range(3):
            x = net.Relu(net.MatMul(x, net.normal(64, 64, scale=scale)))
        return net.weights, net.model(net.MatMul(x, net.normal(64, 8)))

    engine, x = half(chain(1 / 8)[1], device), normal(16, 64)
    weights, model = chain(1 / 64)
    engine.refit(weights)
    assert error(engine, model, x) < 5e-3
    weights, model = chain(3e-4)
    with pytest.raises(ValueError, match="too small for FP16; build the model again"):
        engine.refit(weights)
    assert error(half(model, device), model, x) < 5e-3
