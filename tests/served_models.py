"""Tiny ONNX models for the tests of model repositories."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def write_model(path, nodes, inputs, outputs, **weights):
    specs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    arrays = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "served", specs, results, arrays)
    path.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString())
    return path


def difference(path, x_shape=("N", 4), y_shape=("N", 4)):
    """z = x - y"""
    return write_model(
        path, [helper.make_node("Sub", ["x:0", "y:0"], ["z:0"])], {"x:0": x_shape, "y:0": y_shape}, ["z:0"]
    )


def sums(path, axis):
    """Over axis 1 it leaves only the batch; over axis 0 there is no batch in the result."""
    node = helper.make_node("ReduceSum", ["x", "axes"], ["sum"], keepdims=0)
    return write_model(path, [node], {"x": ("N", "width")}, ["sum"], axes=np.int64([axis]))
