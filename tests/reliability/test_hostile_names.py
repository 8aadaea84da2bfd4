"""A name stays text wherever it is shown or written, stays inside its folder, and no pickle is opened."""

import ast
import json
import os
import pickle
import re
import zipfile

import numpy as np
import onnx
import pytest
from onnx_models import normal, parse

import tensorkiln

# Escape sequences in 7 and 8 bits, a new line, a reversal of the text, and the ends of a string and of an element.
HOSTILE = '\x1b]0;title\x07\x9b2J\r\nFORGED\u202e"} </script><b>é\\'
NOT_UTF8 = b"\xff\x9b"
PLACEHOLDER = "~~"


def hostile(name):
    return name + HOSTILE + PLACEHOLDER


def as_bytes(name):
    return hostile(name).encode().replace(PLACEHOLDER.encode(), NOT_UTF8)


def as_text(name, errors="surrogateescape"):
    return as_bytes(name).decode(errors=errors)


def hostile_model(path, last_op="Relu"):
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { a = MatMul(x, w)  y = Relu(a) }", w=normal(4, 4))
    graph = model.graph
    graph.node[1].op_type = last_op
    for port in [*graph.input, *graph.output]:
        port.type.tensor_type.shape.dim[0].dim_param = hostile("n")
    for named in [*graph.input, *graph.output, *graph.initializer]:
        named.name = hostile(named.name)
    for node in graph.node:
        node.name, node.input[:], node.output[:] = hostile("node"), map(hostile, node.input), map(hostile, node.output)
    path.write_bytes(model.SerializeToString().replace(PLACEHOLDER.encode(), NOT_UTF8))
    return path


@pytest.fixture
def model(tmp_path):
    np.save(tmp_path / "x.npy", normal(16, 4))
    np.save(tmp_path / "wrong.npy", normal(8, 5))
    hostile_model(tmp_path / "unknown.onnx", hostile("Op"))
    return hostile_model(tmp_path / "model.onnx")


def assert_harmless(text):
    assert "FORGED" in text
    assert all(line.isprintable() and not line.startswith("FORGED") for line in text.split("\n")), ascii(text)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("inspect model.onnx --verbose", 0),
        ("inspect model.onnx --json", 0),
        ("inspect model.onnx --exclude Relu --min-segment-size 0", 0),
        ("inspect model.onnx --precision int8 --calibration x.npy --tolerance 0.5 --verbose", 0),
        ("inspect model.onnx --precision int8 --calibration wrong.npy", 1),
        ("inspect model.onnx --dims m=1:2:3", 1),
        ("inspect unknown.onnx", 1),
        ("run model.onnx -i x.npy", 0),
        ("run model.onnx -i wrong.npy", 1),
        ("run model.onnx", 1),
        ("bench model.onnx --warmup 0 --iterations 1 --profile", 0),
        ("check model.onnx --against model.onnx --layers --precision fp16 --strict-types --rtol 1e-9", 1),
        ("trtexec --onnx=model.onnx --warmUp=0 --duration=0 --dumpOutput --dumpLayerInfo", 0),
    ],
)
def test_on_the_terminal(kiln, model, line, status):
    done = kiln(*line.split(), "--device=cpu", status=status, cwd=model.parent, encoding="utf-8")
    assert_harmless(done.stdout + done.stderr)


def test_in_python(model, caplog):
    engine = tensorkiln.build(model, device="cpu", exclude=["Relu"], min_segment_size=0)
    assert list(engine.run({as_text("x"): normal(2, 4)})) == [as_text("y")]
    for text in (caplog.text, repr(engine), engine.summary(), str(engine.layers)):
        assert_harmless(text)
    for work in (
        lambda: engine.run({"z": normal(2, 4)}),
        lambda: engine.refit({as_text("w"): normal(2)}),
        lambda: tensorkiln.build(model.with_name("unknown.onnx")),
    ):
        with pytest.raises(ValueError) as raised:
            work()
        assert_harmless(str(raised.value))


def test_in_json_and_html(kiln, model, tmp_path):
    described = kiln.json("inspect", model, "--device=cpu", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    data = json.loads(re.search('id="data">(.*?)</script>', page)[1])
    assert described["inputs"][0]["name"] == data["inputs"][0]["name"] == as_text("x", "replace")
    assert page.count("FORGED") == json.dumps(data).count("FORGED") and "<b>é" not in page


def test_in_an_exported_model_and_in_saved_results(kiln, model, tmp_path):
    engine = tensorkiln.build(model, device="cpu")
    engine.export_onnx(tmp_path / "exported.onnx")
    assert onnx.load(tmp_path / "exported.onnx").graph.input[0].name == as_bytes("x")
    (expected,) = engine.run([np.load(tmp_path / "x.npy")]).values()
    kiln("run", tmp_path / "exported.onnx", "--device=cpu", "-i", tmp_path / "x.npy", "-o", tmp_path / "y.npz")
    (actual,) = np.load(tmp_path / "y.npz").values()
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_in_a_repository(model, tmp_path):
    name = 'a "b" {c}'
    published = tensorkiln.publish(tensorkiln.build(model, device="cpu"), tmp_path / "models", name)
    config = (published.folder.parent / "config.pbtxt").read_text("ascii")
    names = [ast.literal_eval("b" + quoted) for quoted in re.findall(r'name: ("[^"\n]*")\n', config)]
    assert names == [name.encode(), as_bytes("x"), as_bytes("y")]


@pytest.mark.parametrize(
    "name", ["..", ".", "../outside", "a/../../outside", "{outside}", "..\\outside", "a\0", "link"]
)
def test_a_model_name_stays_in_the_repository(lenet_engine, tmp_path, name):
    outside, models = tmp_path / "outside", tmp_path / "models"
    outside.mkdir()
    models.mkdir()
    (models / "link").symlink_to(outside)
    with pytest.raises(ValueError, match=r"plain name|outside the folder"):
        tensorkiln.publish(tensorkiln.load(lenet_engine), models, name.format(outside=outside))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["link", "models", "outside"]


@pytest.mark.parametrize("link", ["m/config.pbtxt", "m/.staging", "m/1", "m_1.zip"])
def test_no_link_in_a_repository_is_written_through(lenet_engine, tmp_path, link):
    outside, models = tmp_path / "outside", tmp_path / "models"
    outside.mkdir()
    (outside / "file").write_text("kept")
    (models / "m").mkdir(parents=True)
    (models / link).symlink_to(outside / "file" if "." in link[3:] else outside)
    try:
        tensorkiln.publish(tensorkiln.load(lenet_engine), models, "m")
    except ValueError as error:
        assert "outside the folder" in str(error)
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("file", "kept")]


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["weights.pdparams", "old.pt", "new.pt", "objects.npy", "objects.npz"])
def test_no_pickle_is_opened(kiln, lenet, lenet_engine, tmp_path, name):
    trap, path, model = Trap(tmp_path / "sprung"), tmp_path / name, lenet / "lenet5.onnx"
    if name.startswith("objects"):
        (np.save if path.suffix == ".npy" else np.savez)(path, np.array([trap]))
    elif name == "new.pt":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(trap, 2))
    else:
        path.write_bytes(pickle.dumps(trap, 2))
    for use in (
        lambda: tensorkiln.build(path),
        lambda: tensorkiln.load(path),
        lambda: tensorkiln.load(lenet_engine).refit(path),
        lambda: tensorkiln.build(model, precision="int8", calibration=path),
    ):
        with pytest.raises(ValueError, match=name):
            use()
    refusal = kiln("run", lenet_engine, "-i", path, status=1).stderr
    assert ("not plain numbers" if name.startswith("objects") else name) in refusal
    assert not (tmp_path / "sprung").exists()
