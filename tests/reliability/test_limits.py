"""Small files that ask for too much. Each must be refused by name, within a second and a gigabyte."""

import io
import json
import os
import resource
import shutil
import struct
import zipfile
import zlib

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import parse
from tensorflow_graphs import X, constant, field, function, node

import tensorkiln

FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def capped(seconds=1):
    """The system kills the command once it has had this much processor time."""

    def apply():
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    return {"preexec_fn": apply}


def graph(body, x="float[2]", functions=(), **weights):
    definitions = "".join(f"{FUNCTION} F{i} (x) => (y) {{ {each} }}" for i, each in enumerate(functions))
    return parse(f"g ({x} x) => (float[] y) {{ {body} }} {definitions}", **weights)


def nested(depth, wrap):
    """A body that gives y0 from x, inside `depth` of what `wrap(body, level)` makes."""
    body = f"y{depth} = Relu(x)"
    for level in reversed(range(depth)):
        body = wrap(body, level)
    return body + " y = Identity(y0)"


def branch(body, i):
    return f"y{i} = If(c) <then_branch = t () => (y{i + 1}) {{ {body} }}, else_branch = e () => (r) {{ r = Neg(x) }}>"


def loop(body, i):
    return f"y{i} = Loop(n, c, x) <body = b (i{i}, c{i}, x{i}) => (c{i}, y{i + 1}) {{ {body} }}>"


def deep_branches():
    """Deeper than the protobuf library would nest them."""
    inner = field(1, helper.make_node("Relu", ["x"], ["y"]).SerializeToString()) + field(12, field(1, "y"))
    for _ in range(500):
        attribute = field(5, field(1, "then_branch"), field(6, inner))
        inner = field(1, field(1, "c"), field(2, "y"), field(4, "If"), attribute) + field(12, field(1, "y"))
    return field(1, 10) + field(7, inner) + field(8, field(2, 18))


def sparse(*sizes):
    model = graph(f"y = Sum(x, {', '.join(f's{i}' for i in range(len(sizes)))})", "float[1]")
    for i, size in enumerate(sizes):
        values, indices = onnx.numpy_helper.from_array(np.float32([1]), f"s{i}"), np.int64([0])
        model.graph.sparse_initializer.append(
            helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), [size])
        )
    return model


def doubling_formula():
    steps = " ".join(f"a{i} = Add(s{i}, one) s{i + 1} = Div(a{i}, s{i})" for i in range(100))
    return graph(f"s0 = Shape(x) {steps} y = Expand(x, s100)", "float[n]", one=np.int64([1]))


def mxnet_chain(op, attrs, result):
    """Each of 999 nodes reads that result of the one before it."""
    nodes = [{"op": "null", "name": "x", "inputs": []}]
    nodes += [{"op": op, "name": f"n{i}", "attrs": attrs, "inputs": [[i, result]]} for i in range(999)]
    return json.dumps({"nodes": nodes, "heads": [[999, 0]]}).encode()


def doubling_paddle_lists():
    tensor = {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, [2]]}
    ops = [{"#": "1.data", "A": [{"N": "name", "AT": {"D": "x"}}], "I": [], "O": [{"%": 1, "TT": tensor}]}]
    ops += [{"#": "0.combine", "A": [], "I": [{"%": i}] * 2, "O": [{"%": i + 1}]} for i in range(1, 64)]
    return json.dumps({"base_code": {"magic": "pir"}, "program": {"regions": [{"blocks": [{"ops": ops}]}]}}).encode()


def branching_functions(count):
    """Each is an If whose two branches call the next."""

    def calls(name, callee, at):
        branches = {side: field(10, field(1, callee)) for side in ("then_branch", "else_branch")}
        return node(name, "If", *["x" if at == 1 else "a"] * 2, at=at, **branches)

    def definition(i):
        signature = field(1, field(1, f"f{i}"), field(2, field(1, "a")), field(3, field(1, "r")))
        return field(1, signature, calls("n", f"f{i + 1}", 3), field(4, field(1, "r"), field(2, "n:output:0")))

    return X + calls("y", "f0", 1) + field(2, *map(definition, range(count)), function(f"f{count}", "Neg", 200))


BIG = np.int64([1 << 20, 1 << 20])
MODELS = {
    "rank": (lambda: graph("y = Unsqueeze(x, axes)", axes=np.arange(12)), "13 axes, and the limit is 12"),
    "input bytes": (lambda: graph("y = Relu(x)", f"float[{1 << 39}]"), "past the limit of 1.0 TiB"),
    "result bytes": (lambda: graph("y = ConstantOfShape(s)", s=BIG), "past the limit of 1.0 TiB"),
    "overflow": (lambda: graph("y = Tile(x, s)", "float[4]", s=np.int64([1 << 62])), "overflows 64 bits"),
    "padding": (lambda: graph("y = Pad(x, p)", p=np.int64([-(1 << 62), 1 << 62])), "past the limit of 2147483647"),
    "formula": (doubling_formula, "more than 4096 parts"),
    "cycle": (lambda: graph("a = Add(x, y) y = Relu(a)"), "cycle"),
    "recursion": (lambda: graph("y = local.F0(x)", functions=["y = local.F1(x)", "y = local.F0(x)"]), "calls itself"),
    "deep functions": (
        lambda: graph("y = local.F0(x)", functions=[*(f"y = local.F{i + 1}(x)" for i in range(100)), "y = Relu(x)"]),
        "nest more than 32 deep",
    ),
    "deep branches": (deep_branches, "nest more than 32 deep"),
    "doubling functions": (
        lambda: graph(
            "y = local.F0(x)",
            functions=[*(f"a = local.F{i + 1}(x) y = local.F{i + 1}(a)" for i in range(30)), "y = Relu(x)"],
        ),
        "more than 1000000 nodes",
    ),
    "nested loops": (lambda: graph(nested(24, loop), n=2, c=True), "more than 1000000 nodes"),
    "expanding ops": (
        lambda: graph(
            " ".join(f"d{i} = Det(x)" for i in range(999)) + f" y = Sum({', '.join(f'd{i}' for i in range(999))})",
            "float[128, 128]",
        ),
        "expand past the limit",
    ),
    "costly axes": (
        lambda: graph(
            "c = ConstantOfShape(s) r = ReduceSum<keepdims=0>(c) a = Cast<to=7>(r) y = Unsqueeze(x, a)", s=BIG // 16
        ),
        "do not derive it from large tensors",
    ),
    "sparse": (lambda: sparse(1 << 30), "past the limit of 256.0 MiB"),
    "sparse in all": (lambda: sparse(1 << 22, 1 << 26), "past the limit"),
    "length": (lambda: field(1, 10) + field(8, field(2, 18)) + b"\x3a\xff\xff\xff\xff\xff\x7f", "past the end"),
    "tensorflow cycle": (
        lambda: X + node("a", "Add", "x", "b") + node("b", "Neg", "a") + node("y", "Neg", "b"),
        "cycle",
    ),
    "tensorflow recursion": (lambda: X + node("y", "f", "x") + field(2, function("f", "f", 1)), "call themselves"),
    "tensorflow inlining": (
        lambda: X + node("y", "f0", "x") + field(2, function("f0", "f1", 1000), function("f1", "Neg", 1000)),
        "more than 1000000 nodes",
    ),
    "tensorflow branches": (lambda: branching_functions(14), "more than 1000000 nodes"),
    "tensorflow repeats": (lambda: X + constant("c", 1 << 40) + node("y", "Add", "x", "c"), "past the limit"),
    "tensorflow overflow": (lambda: X + constant("c", 1 << 40, 1 << 40) + node("y", "Add", "x", "c"), "too many"),
    "mxnet results": (lambda: mxnet_chain("split", {"num_outputs": "65536"}, 0), "more than 1000000 tensors"),
    "mxnet edges": (lambda: mxnet_chain("relu", {}, 65535), "more than 1000000 tensors"),
    "json nesting": (lambda: b'{"nodes": [{"op": ' + b"[" * 100_000, "nested more than 256 deep"),
    "paddle lists": (doubling_paddle_lists, "lists expand"),
}


def saved(model, folder):
    path = folder / "model"
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    return path


def build(kiln, model, folder, status, seconds=1):
    settings = ["--device", "cpu", "--threads", 1, "--optimization-level", 0]
    return kiln("build", saved(model, folder), "-o", folder / "engine", *settings, status=status, **capped(seconds))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_past_a_limit_is_refused_at_once(kiln, tmp_path, name):
    make, cause = MODELS[name]
    assert cause in build(kiln, make(), tmp_path, status=1).stderr


def test_a_model_may_nest_up_to_the_limit():
    model = graph(nested(15, branch), c=True)
    np.testing.assert_array_equal(tensorkiln.build(model, device="cpu").run([np.float32([-1, 2])])["y"], [0, 2])


def test_folding_stops_before_constants_fill_the_memory(kiln, tmp_path):
    steps = " ".join(f"c{i + 1} = Concat<axis=0>(c{i}, c{i})" for i in range(26))
    model = graph(f"{steps} m = ReduceMax(c26) y = Add(x, m)", c0=np.float32([1, 2]))
    assert "constant folding reached its limit" in build(kiln, model, tmp_path, status=0, seconds=3).stderr


def test_a_weight_behind_a_long_chain_is_right_but_fixed(tmp_path):
    steps = " ".join(f"w{i + 1} = Neg(w{i})" for i in range(3001))
    engine = tensorkiln.build(graph(f"{steps} y = Add(x, w3001)", w0=np.float32([1, 2])), device="cpu")
    engine.save(tmp_path / "engine")
    engine = tensorkiln.load(tmp_path / "engine")
    np.testing.assert_array_equal(engine.run([np.float32([5, 5])])["y"], [4, 3])
    with pytest.raises(ValueError, match="'w0' cannot change"):
        engine.refit({"w0": np.float32([3, 4])})


def npy(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header


def npz_that_lies():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("images.npy", npy((1 << 19, 1, 28, 28)))
    data = bytearray(file.getvalue())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, (1 << 31) - 1)
    return bytes(data)


def png(side):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(bytes(9)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


DATA = {
    "short array": (npy((1 << 30, 1, 28, 28)), "does not fit"),
    "overflow": (npy((1 << 62, 1 << 62)), "too many elements"),
    "long header": (b"\x93NUMPY\2\0\xff\xff\xff\xff", "the limit is 65536"),
    "zip": (npz_that_lies(), "more than the archive can hold"),
    "image": (png(60_000), "limit"),
}


@pytest.mark.parametrize("name", DATA)
def test_data_past_a_limit_is_refused_at_once(kiln, lenet_engine, tmp_path, name):
    data, cause = DATA[name]
    words = ["-i", saved(data, tmp_path), "--threads=1", "--preprocess=scale=1"]
    assert cause in kiln("run", lenet_engine, *words, status=1, **capped()).stderr


def test_a_model_of_more_than_two_gigabytes(tmp_path):
    """Its table is a file with holes, so only the rows that are looked up take room on the disk."""
    if shutil.disk_usage(tmp_path).free < 4 << 30 or os.sysconf("SC_PHYS_PAGES") * resource.getpagesize() < 8 << 30:
        pytest.skip("it takes 4 GB of disk and 8 GB of memory")
    rows, width = 560_000, 1024
    picked = np.int64([0, (1 << 31) // (4 * width), rows - 1])
    table = np.memmap(tmp_path / "data", np.float32, "w+", offset=1 << 32, shape=(rows, width))
    table[picked] = expected = np.random.default_rng(0).standard_normal((3, width), np.float32)
    table.flush()
    model = parse("g (int64[n] x) => (float[n, 1024] y) { y = Gather(w, x) }", w=np.float32([0]))
    weight = model.graph.initializer[0]
    weight.dims[:] = rows, width
    onnx.external_data_helper.set_external_data(weight, "data", 1 << 32, table.nbytes)
    weight.ClearField("raw_data")
    tensorkiln.build(saved(model, tmp_path), device="cpu").save(tmp_path / "engine")
    try:
        np.testing.assert_array_equal(tensorkiln.load(tmp_path / "engine").run([picked])["y"], expected)
    finally:
        (tmp_path / "engine").unlink()
