"""Small ONNX models for tests, and their comparison with ONNX Runtime."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tensorkiln


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def parse(text, opset=18, **weights):
    """A model from ONNX's text syntax, with `weights` as its initialisers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 4, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def one_node(op, x, *weights, outputs=1, opset=18, dynamic=(), **attributes):
    """A model that applies `op` to an input like `x` and to constants; None leaves an operand out."""
    domain, _, op = op.rpartition(".")
    names = ["" if value is None else f"w{i}" for i, value in enumerate(weights)]
    results = [f"y{i}" for i in range(outputs)]
    shape = [f"d{i}" if i in dynamic else size for i, size in enumerate(x.shape)]
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], results, domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), shape)],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in zip(names, weights, strict=True) if name],
    )
    opsets = [
        helper.make_opsetid("", opset),
        helper.make_opsetid("com.microsoft", 1),
        helper.make_opsetid("ai.onnx.ml", 4),
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def oracle(model):
    """A session that runs every node of a model, or of its bytes, as written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    encoded = model if isinstance(model, bytes) else model.SerializeToString()
    return onnxruntime.InferenceSession(encoded, options, providers=["CPUExecutionProvider"])


def assert_matches(model, *feeds, atol=2e-5):
    """One engine on each device gives ONNX Runtime's answers for all of `feeds`."""
    session = oracle(model)
    for device in ("reference", "cpu"):
        engine = tensorkiln.build(model, device=device, optimization_level=0)
        for feed in feeds:
            for actual, expected in zip(engine.run(feed).values(), session.run(None, feed), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol, strict=True)


def reloaded_and_exported(engine):
    """The engine after a save and a load, and ONNX Runtime's session on its export."""
    with tempfile.TemporaryDirectory() as folder:
        engine.save(Path(folder, "engine"))
        engine.export_onnx(Path(folder, "export"))
        return tensorkiln.load(Path(folder, "engine")), oracle(Path(folder, "export").read_bytes())


def assert_matches_on(device, model, *feeds, expected=None, atol=2e-5, **settings):
    """An engine that was saved and loaded, and its export, give ONNX Runtime's answers or else `expected(*inputs)`.

    A feed lists the inputs in order. Returns the engine.
    """
    engine, exported = reloaded_and_exported(tensorkiln.build(model, device=device, **settings))
    for arrays in feeds:
        feed = dict(zip([spec.name for spec in engine.inputs], map(np.asarray, arrays), strict=True))
        wanted = expected(*feed.values()) if expected else oracle(model).run(None, feed)
        for results in (engine.run(feed).values(), exported.run(None, feed)):
            for actual, value in zip(results, wanted, strict=True):
                np.testing.assert_allclose(actual, value, rtol=1e-4, atol=atol, strict=True)
    return engine
