"""Published models, the ways that files are laid out, cuts, and bad files."""

import os
import re
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import normal, parse

import tensorkiln

X, W = normal(2, 3), normal(3, 4)
LAYERS = "g (float[n,3] x) => (float[n,4] y) { [first] r = Relu(x) [second] m = MatMul(r, w) [third] y = Tanh(m) }"
ANSWER = np.tanh(np.maximum(X, 0) @ W)


def build(model, **settings):
    return tensorkiln.build(model, device="reference", **settings)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def refusal(model, **settings):
    started = time.process_time()
    with pytest.raises(tensorkiln.InvalidError) as caught:
        build(model, **settings)
    assert time.process_time() - started < 1
    return str(caught.value)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_the_zoo_mnist_gives_its_published_outputs(corpus, device):
    folder = corpus / "onnx_zoo_libonnx" / "mnist_8"
    engine = tensorkiln.build(folder / "model.onnx", device=device)
    for i in range(3):
        x, y = (onnx.load_tensor(folder / f"test_data_set_{i}" / f"{name}_0.pb") for name in ("input", "output"))
        (actual,) = engine.run([numpy_helper.to_array(x)]).values()
        np.testing.assert_allclose(actual, numpy_helper.to_array(y), rtol=1e-4, atol=1e-2)


def test_the_fp16_squeezenet_gives_its_published_output(corpus):
    folder = corpus / "onnx_winml"
    fish = np.array(re.findall(r"[\d.]+", (folder / "fish.csv").read_text()), np.float16).reshape(1, 3, 224, 224)
    expected = np.loadtxt(folder / "Squeezenet_fp16_fish_input_CPU.csv", delimiter=",", skiprows=1)[:, 1]
    (actual,) = tensorkiln.build(folder / "SqueezeNet_fp16.onnx", device="cpu").run([fish]).values()
    np.testing.assert_allclose(actual.ravel(), expected, atol=2e-3)


def test_unsorted_nodes_dead_nodes_and_weights_listed_as_inputs():
    model = parse(LAYERS, w=W)
    model.graph.node.append(helper.make_node("Unknown", ["x"], ["dead"]))
    model.graph.node.reverse()
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, W.shape))
    engine = build(model)
    assert [spec.name for spec in engine.inputs] == ["x"]
    assert_close(engine.run([X])["y"], ANSWER)
    assert {"first", "second", "third"} == {name for layer in engine.layers for name in layer.source_nodes}


def test_inner_tensors_as_outputs():
    results = build(parse(LAYERS, w=W), outputs=["m", "r"]).run([X])
    assert list(results) == ["m", "r"]
    assert_close(results["m"], np.maximum(X, 0) @ W)
    assert "'mm'" in refusal(parse(LAYERS, w=W), outputs=["mm"])


def test_cuts_at_inner_tensors_and_weights():
    model = parse(LAYERS, w=W)
    assert_close(build(model, inputs=[tensorkiln.Input("r")]).run({"r": X})["y"], np.tanh(X @ W))
    assert_close(build(model, inputs=[tensorkiln.Input("w")]).run({"x": X, "w": -W})["y"], -ANSWER)
    assert_close(build(model, constants={"r": X}).run({})["y"], np.tanh(X @ W))


def test_a_cut_removes_an_unknown_op():
    model = parse(LAYERS.replace("Relu", "Decode"), w=W)
    assert_close(build(model, inputs=[tensorkiln.Input("r", shape=(2, 3))]).run([X])["y"], np.tanh(X @ W))


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "int16", "uint32", "uint64", "int64", "bool"])
def test_tensors_in_typed_fields(dtype):
    values = np.array([0, 1, 100, -3]).astype(dtype)
    model = parse("g () => (float[4] y) { y = Identity(w) }")
    model.graph.initializer.append(helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(values.dtype), [4], values))
    np.testing.assert_array_equal(build(model).run({})["y"], values, strict=True)


def test_a_sparse_initialiser():
    model = parse("g () => (float[2,2] y) { y = Identity(w) }")
    parts = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.int64([[0, 1], [1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert_close(build(model).run({})["y"], [[0, 5], [7, 0]])


def with_external_data(folder, location, **entries):
    model = parse(LAYERS, w=W)
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_at_an_odd_offset(tmp_path, monkeypatch):
    (tmp_path / "weights é.bin").write_bytes(b"abc" + W.tobytes())
    path = with_external_data(tmp_path, "weights é.bin", offset=3)
    assert_close(build(path).run([X])["y"], ANSWER)
    assert "pass the model's path" in refusal(path.read_bytes())
    monkeypatch.chdir(tmp_path)
    assert_close(build(Path(path.name)).run([X])["y"], ANSWER)


@pytest.mark.parametrize("location", ["../outside.bin", "{folder}/outside.bin", "link.bin", "absent.bin"])
def test_external_data_stays_in_the_models_folder(tmp_path, location):
    (tmp_path / "outside.bin").write_bytes(W.tobytes())
    location = location.format(folder=tmp_path)
    path = with_external_data(tmp_path / "model", location)
    os.symlink(tmp_path / "outside.bin", path.with_name("link.bin"))
    assert location in refusal(path)


@pytest.mark.parametrize("entries", [{"offset": 4}, {"offset": 2**64 - 1}, {"length": 8}, {"offset": "-1"}])
def test_external_data_must_fit_its_file(tmp_path, entries):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    assert "tensor 'w'" in refusal(with_external_data(tmp_path, "w.bin", **entries))


def test_an_error_names_the_file_the_node_and_the_op(tmp_path):
    onnx.save(parse(LAYERS, w=W.T), tmp_path / "bad.onnx")
    assert re.search(r"bad\.onnx.*node 'second' \(MatMul\).*inner sizes", refusal(tmp_path / "bad.onnx"))


def test_unsupported_ops_are_listed_together():
    message = refusal(
        parse("""g (float[2] x, bool c) => (float[2] y) {
          a = First(x)
          y = If(c) <then_branch = t () => (float[2] p) { p = com.microsoft.Second(a) },
                     else_branch = e () => (float[2] q) { q = local.F(a) }> }
        <domain: "local", opset_import: ["": 18]> F (x) => (y) { y = Third(x) }""")
    )
    assert all(op in message for op in ("First", "com.microsoft.Second", "Third"))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
        ("y = Relu(ghost)", "'ghost'"),
        ("y = Relu(x)  y = Neg(x)", "two nodes produce 'y'"),
        ("y = Add(x)", "input 1 is missing"),
        ("y = Relu<novel=1>(x)", "'novel'"),
        ("y = Softmax<axis=0.5>(x)", "wrong type"),
        ("y = Softmax<axis=7>(x)", "axis 7"),
        ("y = Cast<to=8>(x)", "string"),
        ("a = Cast<to=7>(x)  y = Unsqueeze(x, a)", "pin input 'x'"),
    ],
)
def test_a_malformed_graph_is_refused(body, cause):
    assert cause in refusal(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


@pytest.mark.parametrize("dims", [[3, 5], [-3, -4], [2**40, 2**40], [2**36], [1] * 100])
def test_a_tensor_whose_shape_lies_is_refused(dims):
    model = parse(LAYERS, w=W)
    model.graph.initializer[0].dims[:] = dims
    assert "tensor 'w'" in refusal(model)


def test_every_truncation_is_refused():
    whole = parse(LAYERS, w=W)
    del whole.opset_import[1:]
    data = whole.SerializeToString()
    for length in range(len(data)):
        assert refusal(data[:length])
    assert "truncated" in refusal(data[: len(data) // 2])


def test_a_flipped_bit_gives_an_engine_or_a_refusal():
    data, refused = parse(LAYERS, w=W).SerializeToString(), 0
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            build(damaged)
        except tensorkiln.InvalidError:
            refused += 1
    assert refused > len(data)


def test_external_data_in_hugging_faces_cache(tmp_path):
    model = parse("g (float[n,40] x) => (float[n,40] y) { y = MatMul(x, w) }", w=normal(40, 40))
    blobs, snapshot, elsewhere = tmp_path / "blobs", tmp_path / "snapshots/main/onnx", tmp_path / "other/blobs"
    for folder in blobs, snapshot, elsewhere:
        folder.mkdir(parents=True)
    onnx.save(model, blobs / "a", save_as_external_data=True, location="model.onnx_data")
    (blobs / "model.onnx_data").rename(blobs / "b")
    (snapshot / "model.onnx").symlink_to("../../../blobs/a")
    data = snapshot / "model.onnx_data"
    data.symlink_to("../../../blobs/b")
    y = tensorkiln.build(snapshot / "model.onnx").run([np.eye(40, dtype=np.float32)])["y"]
    np.testing.assert_allclose(y, normal(40, 40), atol=1e-6)

    for target in elsewhere / "b", tmp_path / "b":
        target.write_bytes((blobs / "b").read_bytes())
        data.unlink()
        data.symlink_to(target)
        with pytest.raises(ValueError, match="outside the folder"):
            tensorkiln.build(snapshot / "model.onnx")
