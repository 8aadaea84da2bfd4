"""The published model.py, under a stand-in for Triton's own module. tests/frameworks serves it with a real Triton."""

import json
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from served_models import difference, sums

import tensorkiln

SOURCE = Path(__file__).parents[2] / "src" / "repository" / "triton_model.py"


class Tensor:
    """Holds a NumPy array, or a CuPy one."""

    def __init__(self, name, array):
        self.name, self.array = name, array

    def is_cpu(self):
        return isinstance(self.array, np.ndarray)

    def as_numpy(self):
        assert self.is_cpu()
        return self.array

    def to_dlpack(self):
        return self.array.__dlpack__()

    @classmethod
    def from_dlpack(cls, name, capsule):
        holder = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (2, 0))
        return cls(name, sys.modules["cupy"].from_dlpack(holder))


@pytest.fixture
def serve(tmp_path, monkeypatch):
    triton = SimpleNamespace(
        Tensor=Tensor,
        InferenceResponse=lambda tensors=(), error=None: error or {each.name: each.array for each in tensors},
        TritonError=str,
        get_input_tensor_by_name=lambda request, name: Tensor(name, request[name]),
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", triton)

    def serve(model, device="cpu", **keys):
        keys |= {"input_model": model, "model_name": "m", "export_path": tmp_path / model.stem, "device": device}
        folder = tensorkiln.BuildRequest.from_json(keys | {"optimization_level": 0}).run().folder
        assert (folder / "model.py").read_text() == SOURCE.read_text()
        text = (folder.parent / "config.pbtxt").read_text()
        pairs = re.findall(r'key: "(.*)"\s+value { string_value: "(.*)"', text)
        assert (("FORCE_CPU_ONLY_INPUT_TENSORS", "no") in pairs) == (device == "cuda")
        config = {"max_batch_size": int(re.search(r"max_batch_size: (\d+)", text)[1])}
        backend = runpy.run_path(str(folder / "model.py"))["TritonPythonModel"]()
        kind = "GPU" if device == "cuda" else "CPU"
        backend.initialize(
            {"model_instance_kind": kind, "model_instance_device_id": "0", "model_config": json.dumps(config)}
        )
        return backend.execute

    return serve


def rows(count):
    return np.arange(4 * count, dtype=np.float32).reshape(count, 4) + count


def test_signatures_are_the_names_that_clients_use(serve, tmp_path):
    model = difference(tmp_path / "model.onnx")
    execute = serve(model, input_names=["y:0", "x:0"], input_signatures=["less", "from"], output_signatures=["rest"])
    answers = execute([{"from": 3 * rows(n), "less": rows(n)} for n in (1, 3)])
    assert [answer["rest"].tolist() for answer in answers] == [(2 * rows(n)).tolist() for n in (1, 3)]
    with pytest.raises(ValueError, match="has 1 entries, but the model has 2 inputs"):
        serve(model, input_signatures=["one"])
    with pytest.raises(ValueError, match="gives two inputs the name 'same'"):
        serve(model, input_signatures=["same", "same"])


def test_each_version_keeps_its_own_signatures(serve, tmp_path):
    model, request = difference(tmp_path / "model.onnx"), {"a": 3 * rows(1), "b": rows(1)}
    newer = serve(model, input_signatures=["b", "a"], version=2)
    older = serve(model, input_signatures=["a", "b"], version=1)
    assert newer([request])[0]["z:0"].tolist() == (-2 * rows(1)).tolist()
    assert older([request])[0]["z:0"].tolist() == (2 * rows(1)).tolist()


def test_gpu_tensors_are_joined_and_answered_on_the_gpu(serve, cuda, tmp_path):
    cupy = pytest.importorskip("cupy")
    execute = serve(difference(tmp_path / "difference.onnx"), cuda, max_batch_size=8)
    requests = [
        {"x:0": cupy.asarray(3 * rows(n)), "y:0": cupy.asarray(rows(n)) if n > 1 else rows(n)} for n in (2, 1, 3)
    ]
    for batch in (requests, requests[:1]):
        for answer, request in zip(execute(batch), batch, strict=True):
            assert answer["z:0"].get().tolist() == (2 * rows(len(request["x:0"]))).tolist()
    good, bad = execute([requests[0], requests[0] | {"y:0": cupy.zeros((2, 5), "float32")}])
    assert good["z:0"].shape == (2, 4) and "shape [2, 5]" in bad
    assert isinstance(execute([{"x:0": rows(1), "y:0": rows(1)}])[0]["z:0"], np.ndarray)

    answers = serve(sums(tmp_path / "sums.onnx", 1), cuda, max_batch_size=8)(
        [{"x": cupy.asarray(rows(n))} for n in (1, 2)]
    )
    assert [each["sum"].get().tolist() for each in answers] == [rows(n).sum(1, keepdims=True).tolist() for n in (1, 2)]
