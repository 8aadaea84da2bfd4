"""A custom op serves TensorFlow, MXNet and Paddle models as it does ONNX's."""

import json
import struct

import numpy as np
import pytest
from tensorflow_graphs import X, field, node, shape

import tensorkiln


def scale_and_shift(call):
    x, attributes = call.inputs[0], call.node.attributes
    call.output(0, x.shape)[:] = x * attributes["factor"]
    call.output(1, x.shape)[:] = x + attributes["offset"]


PAIR = tensorkiln.CustomOp("Pair", lambda node, inputs: [inputs[0], inputs[0]], cpu=scale_and_shift)
FACTOR, OFFSET = b"\x25" + struct.pack("<f", 1.5), field(3, 10)


def frozen_graph(folder):
    return X + node("pair", "Pair", "x", factor=FACTOR, offset=OFFSET) + node("y", "Sub", "pair:1", "pair")


def graph_with_function():
    signature = field(1, field(1, "f"), field(2, field(1, "a")), field(3, field(1, "r")))
    body = node("pair", "Pair", "a", at=3, factor=FACTOR) + node("y", "Sub", "pair:shifted:0", "pair:scaled:0", at=3)
    return X + node("y", "f", "x") + field(2, field(1, signature, body, field(4, field(1, "r"), field(2, "y:z:0"))))


def saved_model(folder):
    """The function reads the second output first, and `offset` is only in the op's definition."""
    outputs = [field(3, field(1, name)) for name in ("scaled", "shifted")]
    definition = field(1, field(1, "Pair"), *outputs, field(4, field(1, "offset"), field(3, OFFSET)))

    def entry(at, key):
        return field(at, field(1, key), field(2, field(1, f"{key}:0"), field(2, 1), field(3, shape(2))))

    signature = field(5, field(1, "serving_default"), field(2, entry(1, "x"), entry(2, "y")))
    graph = field(2, field(1, field(2, definition), field(4, "serve")), field(2, graph_with_function()), signature)
    (folder / "saved_model.pb").write_bytes(field(1, 1) + graph)
    return folder


def mxnet_symbol(folder):
    nodes = [
        {"op": "null", "name": "x", "inputs": []},
        {"op": "Pair", "name": "pair", "attrs": {"factor": "1.5", "offset": "10"}, "inputs": [[0, 0, 0]]},
        {"op": "elemwise_sub", "name": "y", "inputs": [[1, 1, 0], [1, 0, 0]]},
    ]
    (folder / "model-symbol.json").write_text(json.dumps({"nodes": nodes, "arg_nodes": [0], "heads": [[2, 0, 0]]}))
    return folder / "model-symbol.json"


def paddle_pir(folder):
    def op(name, operands, results, **attributes):
        vector = {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, [2], "NCHW", [], 0]}
        listed = [{"N": key, "AT": {"D": value}} for key, value in attributes.items()]
        return {
            "#": name,
            "A": listed,
            "I": [{"%": i} for i in operands],
            "O": [{"%": i, "TT": vector} for i in results],
        }

    ops = [
        op("1.feed", [], [1]) | {"A": [{"N": "name", "AT": {"D": "x"}}]},
        op("3.Pair", [1], [2, 3], factor=1.5, offset=10),
        op("1.subtract", [3, 2], [4]),
        op("1.fetch", [4], [5]) | {"A": [{"N": "name", "AT": {"D": "y"}}]},
    ]
    program = {"base_code": {"magic": "pir"}, "program": {"regions": [{"blocks": [{"ops": ops}]}]}}
    (folder / "model.json").write_text(json.dumps(program))
    return folder / "model.json"


def paddle_legacy(folder):
    """The custom op's slots have names of its own."""

    def op(kind, inputs, outputs, *attributes):
        slots = [
            field(at, field(1, k), field(2, v)) for at, each in ((1, inputs), (2, outputs)) for k, v in each.items()
        ]
        return field(4, *slots, field(3, kind), *attributes)

    vector = field(2, field(1, 7), field(3, field(1, field(1, 5), field(2, 2))))
    attributes = field(4, field(1, "factor"), FACTOR), field(4, field(1, "offset"), OFFSET)
    ops = [
        op("feed", {"X": "feed"}, {"Out": "x"}),
        op("Pair", {"Input": "x"}, {"Scaled": "a", "Shifted": "b"}, *attributes),
        op("elementwise_sub", {"X": "b", "Y": "a"}, {"Out": "y"}),
        op("fetch", {"X": "y"}, {"Out": "fetch"}),
    ]
    variables = [field(3, field(1, name), vector) for name in "xaby"]
    (folder / "model.pdmodel").write_bytes(field(1, field(1, 0), field(2, 0), *variables, *ops))
    return folder / "model.pdmodel"


@pytest.mark.parametrize("write", [frozen_graph, saved_model, mxnet_symbol, paddle_pir, paddle_legacy])
def test_attributes_and_the_order_of_results(write, tmp_path):
    model, settings = write(tmp_path), {"inputs": [tensorkiln.Input(shape=[2])], "device": "cpu"}
    with pytest.raises(tensorkiln.InvalidError, match="Pair"):
        tensorkiln.build(model, **settings)
    engine = tensorkiln.load(tensorkiln.build(model, custom_ops=[PAIR], **settings).serialize(), custom_ops=[PAIR])
    (y,) = engine.run([np.float32([2, 4])]).values()
    assert y.tolist() == [9, 8]


def test_results_whose_order_no_definition_gives_are_refused():
    with pytest.raises(tensorkiln.InvalidError, match="needs its definition"):
        tensorkiln.build(graph_with_function(), custom_ops=[PAIR])


def test_a_fallback_runs_only_its_own_format(tmp_path, caplog):
    with pytest.raises(tensorkiln.InvalidError, match="unsupported MXNet op"):
        tensorkiln.build(mxnet_symbol(tmp_path), fallback="paddle")
    assert "runs no node of a model from MXNet" in caplog.text
