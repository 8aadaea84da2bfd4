"""The fuzzers' first inputs, from the test fixtures. Each seed is a list of parts, as targets.cpp takes them.

Graphs are cut down to one output each, since a small seed runs sooner and a change to it is likelier to matter.
"""

import contextlib
import functools
import io
import json
import os
import struct
import subprocess
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx_models import normal, parse
from recorded_exports import exports, recorded
from stand_in_gpu import STAND_IN, machine, make_toolkit

import tensorkiln

TESTS = Path(__file__).parents[1]
LARGEST = 64 << 10
# Their models have what ONNX's own cases lack: other domains' ops, state, padding, packed weights and FP8.
RECORDED_TESTS = ["readers/onnx", "state", "runtime/test_padding.py", "precision/test_fp8.py"]
RECORDED_TESTS += ["precision/test_packed_weights.py", "export/test_export_guards.py"]


def varint(data, at):
    value = shift = 0
    while True:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return value, at


def fields(message):
    """The number, payload and whole encoding of each field of a protobuf message."""
    at = 0
    while at < len(message):
        key, start = varint(message, at)
        size, after = varint(message, start) if key % 8 in (0, 2) else (8 if key % 8 == 1 else 4, start)
        end = after if key % 8 == 0 else after + size
        yield key >> 3, message[after:end], message[at:end]
        at = end


def payloads(message, number):
    return [payload for each, payload, _ in fields(message) if each == number]


def delimited(number, payload):
    size, head = len(payload), [number << 3 | 2]
    while size > 127:
        head, size = [*head, size & 127 | 128], size >> 7
    return bytes([*head, size]) + payload


def ancestors(root, makes, reads):
    """The positions of the nodes that `root` needs, given the names that each node makes and reads."""
    needed, pending = set(), [root]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += [i for i, names in enumerate(makes) if names & reads[node]]
    return sorted(needed)


def shapes_in(folder, names):
    inputs = recorded(folder)[0] if (folder / "recorded.npz").exists() else {}
    given = [{"name": name, "shape": x.shape} for name, x in inputs.items() if name in names]
    return json.dumps({"inputs": given}).encode()


def onnx_models():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    for position, case in enumerate(cases):
        model, graph = case.model, case.model.graph
        # All inputs but the first become constants, as axes and weights are in real models.
        for port, value in zip(graph.input[1:], case.data_sets[0][0][1:], strict=False):
            if isinstance(value, np.ndarray | np.generic):
                graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), port.name))
        if position % 3 == 0 and graph.input and graph.input[0].type.tensor_type.shape.dim:
            graph.input[0].type.tensor_type.shape.dim[-(position % 2)].dim_param = "n"
        if model.ByteSize() < 6000:
            yield [model.SerializeToString()]
    for on_data in (0, 1):
        text = f"""g (float[n] x) => (float[n] y) {{
            size = Size(x)  y = tensorkiln.Require<on_data = {on_data}, reason = "why">(x, size)
        }}"""
        yield [parse(text).SerializeToString()]
    model = convolutions()
    yield [model.SerializeToString()]
    data = model.graph.initializer[0].raw_data
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "data", 0, len(data))
    model.graph.initializer[0].ClearField("raw_data")
    yield [model.SerializeToString(), data]


@functools.cache
def recorded_builds():
    """The model, the settings and the engine of some builds of each kind that the tests make."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", "-q", "-p", "fuzz.recorder", "-k", "not conformance and not cuda"]
        subprocess.run(
            [*command, *RECORDED_TESTS], cwd=TESTS, env=os.environ | {"KILN_SEED_FOLDER": folder}, check=True
        )
        models = sorted(Path(folder).glob("*.onnx"))
        return [[path.with_suffix(suffix).read_bytes() for suffix in (".onnx", ".json", ".kiln")] for path in models]


def recorded_onnx_models():
    return [[model, b"", settings] for model, settings, _ in recorded_builds()]


def convolutions():
    text = """net (float[1, 16, 6, 6] x) => (float[1, 16, 6, 6] y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, w)
        r = Relu(c)
        d = Conv <pads = [1, 1, 1, 1]> (r, w)
        e = Conv <pads = [1, 1, 1, 1]> (d, w)
        y = local.Twice(e)
    }
    <domain: "local", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }"""
    return parse(text, w=normal(16, 16, 3, 3))


def checkpoints():
    for index in sorted(exports("tensorflow").rglob("*.index")):
        yield index, index.read_bytes(), index.with_suffix(".data-00000-of-00001").read_bytes()


def first_block(index):
    """A table's first block and its compression byte, to which the target adds a checksum that holds."""
    at = varint(index, varint(index, len(index) - 48)[1])[1]
    at = varint(index, at)[0]
    key_size = index[at + 1]
    return index[: varint(index, varint(index, at + 3 + key_size)[1])[0] + 1]


def tensorflow_models():
    for path in sorted(exports("tensorflow").rglob("model")):
        if path.is_dir():
            continue
        graph = path.read_bytes()
        nodes, rest = payloads(graph, 1), b"".join(whole for number, _, whole in fields(graph) if number != 1)
        makes = [set(payloads(node, 1)) for node in nodes]
        reads = [{name.lstrip(b"^").split(b":")[0] for name in payloads(node, 3)} for node in nodes]
        for root in (i for i, name in enumerate(makes) if not any(name & names for names in reads)):
            kept = b"".join(delimited(1, nodes[i]) for i in ancestors(root, makes, reads))
            yield [kept + rest, b"{}"]
    for path, index, shard in checkpoints():
        meta = path.with_suffix(".meta")
        graph = meta if meta.exists() else path.parents[1] / "saved_model.pb"
        settings = b'{"outputs": ["logits"], "constants": {"is_training": false}}' if meta.exists() else b"{}"
        yield [graph.read_bytes(), settings, first_block(index), shard]


def mxnet_models():
    for path in sorted(exports("mxnet").rglob("*-symbol.json")):
        symbol, params = json.loads(path.read_text()), next(path.parent.glob("*.params")).read_bytes()
        nodes = symbol["nodes"]
        makes, reads = [{i} for i in range(len(nodes))], [{edge[0] for edge in node["inputs"]} for node in nodes]
        for head in symbol["heads"]:
            kept = ancestors(head[0], makes, reads)
            part = [nodes[i] | {"inputs": [[kept.index(a), *b] for a, *b in nodes[i]["inputs"]]} for i in kept]
            graph = {"nodes": part, "heads": [[len(kept) - 1, *head[1:]]], "attrs": symbol["attrs"]}
            yield [json.dumps(graph).encode(), shapes_in(path.parent, [node["name"] for node in part]), params]


def beside(path, suffix):
    return [path.with_suffix(suffix).read_bytes()] if path.with_suffix(suffix).exists() else []


def paddle_programs():
    for path in sorted(exports("paddle").rglob("model.json")):
        program = json.loads(path.read_text())
        block = program["program"]["regions"][0]["blocks"][0]
        ops = block["ops"]
        makes = [{each["%"] for each in ([op["O"]] if op["#"] == "p" else op["O"])} for op in ops]
        reads = [{each["%"] for each in op.get("I", [])} - {0} for op in ops]
        for root in (i for i, op in enumerate(ops) if op["#"] == "1.fetch"):
            kept = ancestors(root, makes, reads)
            block["ops"] = [op for i, op in enumerate(ops) if i in kept or op["#"] == "p"]
            yield [json.dumps(program, separators=(",", ":")).encode(), b"{}", *beside(path, ".pdiparams")]


def legacy_paddle_programs():
    def names(op, number):
        return {name for slot in payloads(op, number) for name in payloads(slot, 2)} - {b"feed", b"fetch"}

    def without_notes(op):
        return b"".join(whole for number, body, whole in fields(op) if number != 4 or b"op_" not in body[:6])

    for path in sorted(exports("paddle2").rglob("model.pdmodel")):
        block = payloads(path.read_bytes(), 1)[0]
        ops, head = payloads(block, 4), b"".join(whole for number, _, whole in fields(block) if number < 3)
        makes, reads = [names(op, 2) for op in ops], [names(op, 1) for op in ops]
        for root in (i for i, op in enumerate(ops) if payloads(op, 3) == [b"fetch"]):
            kept = ancestors(root, makes, reads)
            used = set().union(*(makes[i] | reads[i] for i in kept))
            variables = [v for v in payloads(block, 3) if payloads(v, 1)[0] in used or b"\x18\x01" in v]
            body = [delimited(3, v) for v in variables] + [delimited(4, without_notes(ops[i])) for i in kept]
            yield [delimited(1, head + b"".join(body)), b"{}", *beside(path, ".pdiparams")]


def weight_files():
    for path in sorted(exports("mxnet").rglob("*.params")):
        yield [path.read_bytes()]
    for path in sorted(exports("paddle").rglob("*.pdiparams")):
        count = path.with_suffix(".json").read_text().count('"#":"p"')
        yield [path.read_bytes(), "\n".join(map(str, range(count))).encode()]
    for _, index, shard in checkpoints():
        block = first_block(index)
        at = 3 + block[2]
        for table in (index, block):
            yield [table, block[at + 3 : at + 3 + block[at + 1]], shard]
    header = {"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}
    header["b"] = {"dtype": "BOOL", "shape": [2, 2], "data_offsets": [8, 12]}
    text = json.dumps(header).encode()
    yield [struct.pack("<Q", len(text)) + text + bytes(12)]


def refitted_engine():
    """In INT8, refitted without data."""
    data = {"x": normal(8, 16, 6, 6)}
    engine = tensorkiln.build(convolutions(), device="cpu", precision="int8", calibration=data, optimization_level=0)
    engine.refit({"w": normal(16, 16, 3, 3) * 0.99})
    return engine.serialize()


def stand_in_machine(folder):
    """The environment in which a GPU's engines are planned and loaded, though no kernel is compiled or run."""
    return machine(KILN_NVRTC=make_toolkit(Path(folder), "13.0-90"), XDG_CACHE_HOME=folder)


def gpu_engines():
    """They hold the choices of kernels and of routes."""
    text = """g (float[N, 300, 32] x) => (float[N, 300, 32] y) {
        a = MatMul(x, v)  b = Relu(a)  c = MatMul(b, w)  d = LayerNormalization(c, gain)  y = MatMul(d, u)
    }"""
    layers = parse(text, v=normal(32, 64), w=normal(64, 64), gain=normal(64), u=normal(64, 32))
    models = [layers.SerializeToString(), convolutions().SerializeToString()]
    with tempfile.TemporaryDirectory() as folder:
        engines = []
        for model in models:
            Path(folder, "model.onnx").write_bytes(model)
            settings = ["--device=cuda", "--precision=fp16", "--optimization-level=0"]
            command = [STAND_IN.parent / "bin/kiln", "build", "model.onnx", "-o", "engine", *settings]
            subprocess.run(command, cwd=folder, env=stand_in_machine(folder), check=True, capture_output=True)
            engines.append(Path(folder, "engine").read_bytes())
        return engines


def engine_files():
    files = [path.read_bytes() for path in sorted(TESTS.glob("runtime/format_*/*.kiln"))]
    with tempfile.TemporaryDirectory() as folder:
        for model, *_ in list(onnx_models())[::2]:
            with contextlib.suppress(tensorkiln.Error):
                tensorkiln.build(model, device="cpu", optimization_level=0, threads=1).save(f"{folder}/engine")
                files.append(Path(folder, "engine").read_bytes())
    files += [engine for *_, engine in recorded_builds()] + [refitted_engine(), *gpu_engines()]
    yield [files[0][:-8]]
    for file in files:
        manifest, data = struct.unpack_from("<QQ", file, 16)
        yield [file[32 : 32 + manifest], file[len(file) - 8 - data : -8]]


def data_files():
    arrays = {"a": normal(3, 2), "b": np.asfortranarray(normal(2, 3, 2).astype(">f8")), "c": np.array(True)}
    for save in (np.savez, np.savez_compressed):
        save(file := io.BytesIO(), **arrays)
        yield [file.getvalue()]
    for array in arrays.values():
        np.save(file := io.BytesIO(), array)
        yield [file.getvalue()]
    png = (TESTS.parent / "examples/fashion_mnist/boot.png").read_bytes()
    exif = b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x112, 3, 1, 6, 0, 0)
    chunk = struct.pack(">I", len(exif)) + b"eXIf" + exif + struct.pack(">I", zlib.crc32(b"eXIf" + exif))
    yield [png]
    yield [png[:33] + chunk + png[33:]]
    # One grey block, with Huffman tables of one code each.
    segments = [(0xE1, b"Exif\0\0" + exif), (0xDB, bytes([0] + [1] * 64)), (0xC0, bytes([8, 0, 8, 0, 6, 1, 1, 17, 0]))]
    segments += [(0xC4, bytes([table, 1] + [0] * 16)) for table in (0, 16)] + [(0xDA, bytes([1, 1, 0, 0, 63, 0]))]
    jpeg = b"".join(struct.pack(">BBH", 255, mark, len(body) + 2) + body for mark, body in segments)
    yield [b"\xff\xd8" + jpeg + b"\x3f\xff\xd9"]


def cache_files():
    model = convolutions().SerializeToString()
    yield [b"TRT-8600-EntropyCalibration2\nx: 3c010a14\nc: 3d010a14\r\nr: 3d010a14\ny: 3e010a14\n", b"", model]
    with tempfile.TemporaryDirectory() as folder:
        tensorkiln.build(model, device="cpu", timing_cache=folder, threads=1, optimization_level=2)
        yield [b"", next(Path(folder).rglob("*.txt")).read_bytes(), model]


def settings_texts():
    image = {"name": "x", "min": [1, 3], "opt": [2, 3], "max": [4, 3], "dtype": "uint8", "value_range": [0, 1]}
    settings = {
        "precision": "int8",
        "layer_precisions": {"conv*": "fp16"},
        "inputs": [image, {"shape": [-1, 2], "format": "nhwc"}],
        "dims": {"n": [1, 2, 8]},
        "constants": {"k": [[1, 2]], "on": False},
        "tolerance": {"y": 0.1},
        "preprocess": {"resize": 256, "crop": [224, 224], "mean": [0.5]},
        "outputs": ["y"],
        "max_workspace_bytes": "1G",
        "threads": 2,
        "weight_precision": "int4",
        "state": {"h": "next_h"},
        "padding_mask": "mask",
        "seed": 7,
        "disable_passes": ["chain_fusion", "cache_appending"],
        "device": "cuda:1",
    }
    request = {"model_name": "m", "input_model": "m.onnx", "export_path": "out", "version": 3, "max_batch_size": 4}
    request |= {"input_names": ["x"], "input_shapes": [[3, 8, 8]], "input_formats": ["channels_first"]}
    request |= {"data_type": "FP16", "serving_type": "tensorrt"}
    texts = [json.dumps(settings), json.dumps(request), "x:1x3x224x224,'y:0':scalar,2x-1"]
    texts += ["resize=256,crop=224x224,scale=1/255,mean=0.485,0.456,0.406"]
    texts += ["dims=n=1:2:8\nconstants=k=1\ntolerance=0.1\nexclude=a,b\nmax_workspace_bytes=2MiB\n"]
    texts += ["precision=fp8\nweight_precision=int8\nstate=h=next_h,c=next_c\npadding_mask=mask\nseed=-3\n"]
    texts += ["".join(f"{name}={json.dumps(value)}\n" for name, value in settings.items())]
    texts += ["".join(f"KILN_{name.upper()}={json.dumps(value)}\n" for name, value in settings.items())]
    texts += ["MODEL_NAME=m\nONNX_PATH=m.onnx\nEXPORT_PATH=out\nINPUT_NAMES=x\nINPUT_SHAPES=(3,8,8),(2)\nVERSION=1\n"]
    return [[text.encode()] for text in texts]


SOURCES = {
    "onnx": [onnx_models, recorded_onnx_models],
    "tensorflow": [tensorflow_models],
    "mxnet": [mxnet_models],
    "paddle": [paddle_programs, legacy_paddle_programs],
    "weights": [weight_files],
    "engine": [engine_files],
    "data": [data_files],
    "caches": [cache_files],
    "settings": [settings_texts],
}


def seeds_of(target):
    inputs = (b"\n--next part--\n".join(parts) for source in SOURCES[target] for parts in source())
    return [seed for seed in inputs if len(seed) <= LARGEST]
