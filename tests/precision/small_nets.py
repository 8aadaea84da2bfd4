"""Small ONNX models, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_models import normal, oracle

import tensorkiln


class Net:
    """`net.Relu(x)` adds a node named `Relu<n>` and returns its result's name. Arrays become weights."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.weights = [], [], {}

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def weight(self, value):
        name = f"w{len(self.weights)}"
        array = np.asarray(value)
        self.weights[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def __getattr__(self, op):
        def add(*operands, name=None, **attributes):
            names = [operand if isinstance(operand, str) else self.weight(operand) for operand in operands]
            name = name or f"{op}{len(self.nodes)}"
            self.nodes.append(helper.make_node(op, names, [f"{name}:out"], name, **attributes))
            return f"{name}:out"

        return add

    def normal(self, *shape, scale=1.0):
        return (scale * self.random.standard_normal(shape)).astype(np.float32)

    def conv(self, x, inputs, outputs, kernel=3, group=1, **attributes):
        weights = self.normal(outputs, inputs // group, kernel, kernel, scale=(2 * group / inputs) ** 0.5 / kernel)
        bias = self.normal(outputs, scale=0.1)
        return self.Conv(x, weights, bias, pads=[kernel // 2] * 4, group=group, **attributes)

    def dense(self, x, inputs, outputs, name=None):
        sums = self.MatMul(x, self.normal(inputs, outputs, scale=inputs**-0.5), name=name)
        return self.Add(sums, self.normal(outputs, scale=0.1))

    def model(self, *outputs, opset=17):
        graph = helper.make_graph(
            self.nodes,
            "net",
            self.inputs,
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items()],
        )
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10 if opset > 18 else 8
        )
        return onnx.shape_inference.infer_shapes(model).SerializeToString()


def residual_cnn(seed=0):
    """A stem, a pool, two residual blocks, a concatenation and a dense head. Returns the net and its model."""
    net = Net(seed)
    x = net.Relu(net.conv(net.input("x", ["n", 3, 12, 12]), 3, 16, name="stem"))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.Relu(net.Add(net.conv(net.Relu(net.conv(x, 16, 16, name="a")), 16, 16, name="b"), x))
    x = net.Relu(net.Add(net.conv(x, 16, 24, name="c"), net.conv(x, 16, 24, 1, name="shortcut")))
    x = net.Concat(net.Relu(net.conv(x, 24, 8, 1, name="d")), net.Relu(net.conv(x, 24, 8, name="e")), axis=1)
    x = net.Flatten(net.GlobalAveragePool(net.Relu(net.conv(x, 16, 32, 1, name="f"))))
    return net, net.model(net.dense(x, 32, 10, name="head"))


def images(count, seed=1):
    return normal(count, 3, 12, 12, seed=seed)


def right_answer(model, *inputs):
    """ONNX Runtime's first output."""
    session = oracle(model)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})[0]


def build(model, device="cpu", **settings):
    return tensorkiln.build(model, device=device, optimization_level=0, threads=1, **settings)


def half(model, device="cpu", precision="fp16", **settings):
    return build(model, device, precision=precision, strict_types=True, **settings)


def answer(engine, *inputs):
    return next(iter(engine.run(inputs).values()))


def distance(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64))


def error(engine, model, *inputs):
    return distance(answer(engine, *inputs), right_answer(model, *inputs))


def int8_nodes(engine):
    """The source nodes of the products that run in INT8."""
    products = [layer for layer in engine.layers if layer.op in ("Conv", "MatMul") and layer.precision == "int8"]
    return {name for layer in products for name in layer.source_nodes}


def fp8_nodes(engine):
    """Likewise in FP8, whether the device has such products or emulates them."""
    products = [layer for layer in engine.layers if layer.op in ("Conv", "MatMul") and "fp8" in layer.precision]
    return {name for layer in products for name in layer.source_nodes}


def precision_of(engine, node):
    """A CPU's "fp32 (fp16 weights)" counts as "fp16"."""
    label = next(layer.precision for layer in engine.layers if layer.op == "MatMul" and node in layer.source_nodes)
    return label.removeprefix("fp32 (").removesuffix(" weights)")
