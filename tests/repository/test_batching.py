"""One caller's data never changes another's answer. Triton and Ray are stood in for by the little that we call."""

import asyncio
import importlib
import json
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from onnx_models import normal, oracle, parse

import tensorkiln

INDEPENDENT = {
    "product": "a = MatMul(x, w)  y = Softmax(a)",
    "transposed": "a = Transpose(x)  b = MatMul(w, a)  c = Softmax<axis = 0>(b)  y = Transpose(c)",
    "folded": "a = Reshape(x, pairs)  b = Softmax(a)  y = Reshape(b, rows)",
    "attention": "q = Reshape(x, by_row)  a = Attention(q, q, q)  y = Reshape(a, rows)",
    "recurrent": """a = Reshape(x, steps)  t = Transpose<perm = [1, 0, 2]>(a)
        all, h = RNN<hidden_size = 4>(t, into, over)  y = Squeeze(h, zero)""",
}
MIXING = {
    "softmax": "y = Softmax<axis = 0>(x)",
    "centred": "m = ReduceMean(x, zero)  y = Sub(x, m)",
    "quantised": "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
    "running sum": "k = Squeeze(zero)  y = CumSum(x, k)",
    "reversed": "y = Slice(x, minus, far, zero, minus)",
    "shifted": "y = Pad(x, shift)",
    "by size": "n = Shape<end = 1>(x)  f = Cast<to = 1>(n)  y = Div(x, f)",
    "attention": "q = Reshape(x, as_sequence)  a = Attention(q, q, q)  y = Reshape(a, rows)",
    "pooled": """a = Reshape(x, as_image)  b = AveragePool<kernel_shape = [3, 1], pads = [1, 0, 1, 0]>(a)
        y = Reshape(b, rows)""",
    "recurrent": "a = Reshape(x, as_steps)  all = RNN<hidden_size = 4>(a, over, over)  y = Reshape(all, rows)",
    "interleaved": "a = Transpose(x)  y = Reshape(a, rows)",
}
SIZES = {
    "pairs": [-1, 2],
    "rows": [-1, 4],
    "steps": [-1, 2, 2],
    "by_row": [-1, 1, 2, 2],
    "as_sequence": [1, 1, -1, 4],
    "as_image": [1, 1, -1, 4],
    "as_steps": [-1, 1, 4],
    "zero": [0],
    "minus": [-1],
    "far": [-(2**62)],
    "shift": [1, 0, -1, 0],
}
MINE, THEIRS = normal(2, 4), 100 * normal(2, 4, seed=1)


def model_of(body):
    weights = {"w": normal(4, 4), "into": normal(1, 4, 2), "over": normal(1, 4, 4)}
    sizes = {name: np.int64(values) for name, values in SIZES.items()}
    return parse(f"g (float[n, 4] x) => (float[n, 4] y) {{ {body} }}", opset=23, **weights, **sizes)


def engine_of(body, **settings):
    return tensorkiln.build(model_of(body), device="cpu", **settings)


def assert_answers(actual, body, x):
    np.testing.assert_allclose(actual, oracle(model_of(body)).run(None, {"x": x})[0], atol=1e-4)


@pytest.mark.parametrize("body", INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent_rows_are_proved_so(body):
    assert engine_of(body).batching_problem is None


@pytest.mark.parametrize("body", MIXING.values(), ids=MIXING)
def test_rows_that_mix_are_not_batched(body, tmp_path, caplog):
    engine = engine_of(body)
    tensorkiln.publish(engine, tmp_path, "m")
    assert engine.batching_problem
    assert "dynamic_batching" not in (tmp_path / "m/config.pbtxt").read_text()
    assert "will not be batched" in caplog.text


def test_batches_of_different_names_are_one_batch():
    model = parse("g (float[a, 4] x, float[b, 4] z) => (float[a, 4] y) { y = Add(x, z) }")
    assert tensorkiln.build(model, device="cpu").batching_problem is None


@pytest.mark.parametrize("body", [MIXING["quantised"], INDEPENDENT["product"]])
def test_triton_answers_each_request_as_if_alone_whatever_the_config(body, tmp_path, monkeypatch):
    triton = SimpleNamespace(
        get_input_tensor_by_name=lambda request, name: SimpleNamespace(as_numpy=lambda: request),
        Tensor=lambda name, array: array,
        InferenceResponse=list,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", triton)
    folder = tensorkiln.publish(engine_of(body), tmp_path, "m").folder
    served = runpy.run_path(str(folder / "model.py"))["TritonPythonModel"]()
    served.initialize({"model_instance_kind": "CPU", "model_config": json.dumps({"max_batch_size": 8})})
    assert_answers(served.execute([MINE, THEIRS])[0][0], body, MINE)


@pytest.fixture
def ray():
    def batch(**_):
        """Holds a request until a second comes."""

        def decorate(method):
            waiting = []

            async def call(self, request):
                waiting.append((request, answer := asyncio.get_running_loop().create_future()))
                if len(waiting) == 2:
                    for (_, future), result in zip(waiting, await method(self, [r for r, _ in waiting]), strict=True):
                        future.set_result(result)
                return await answer

            return call

        return decorate

    serve = SimpleNamespace(batch=batch, deployment=lambda **_: lambda kind: SimpleNamespace(bind=kind))
    modules = {"ray": SimpleNamespace(is_initialized=bool, serve=serve), "starlette.responses": mock.Mock()}
    with mock.patch.dict(sys.modules, modules):
        sys.modules.pop("tensorkiln.ray", None)
        yield importlib.import_module("tensorkiln.ray")


@pytest.mark.parametrize(("body", "runs"), [(MIXING["softmax"], 2), (INDEPENDENT["product"], 1)])
def test_ray_serve_joins_only_independent_rows(ray, body, runs):
    served = ray.deployment(engine_of(body))

    async def both():
        return await asyncio.gather(served({"x": MINE}), served({"x": THEIRS}))

    with mock.patch.object(tensorkiln.Engine, "run", autospec=True, side_effect=tensorkiln.Engine.run) as run:
        assert_answers(asyncio.run(both())[0]["y"], body, MINE)
    assert run.call_count == runs


def test_ray_data_splits_only_independent_rows(ray, caplog):
    x, apart, mixing = normal(5, 4), INDEPENDENT["product"], MIXING["centred"]
    assert_answers(ray.Predictor(engine_of(apart, max_batch_size=2))({"x": x})["y"], apart, x)
    predictor = ray.Predictor(engine_of(mixing, max_batch_size=2))
    assert "batches are not split" in caplog.text
    assert_answers(predictor({"x": MINE})["y"], mixing, MINE)
    with pytest.raises(ValueError, match="batch_size of at most 2"):
        predictor({"x": x})


def test_ray_data_never_replaces_a_column(ray):
    engine, batch = engine_of(INDEPENDENT["product"]), {"x": MINE, "y": np.arange(2)}
    with pytest.raises(ValueError, match="would replace a column"):
        ray.Predictor(engine)(batch)
    columns = ray.Predictor(engine, prefix="predicted_")(batch)
    assert list(columns) == ["y", "predicted_y"] and columns["y"] is batch["y"]
