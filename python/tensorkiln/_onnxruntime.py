"""`fallback="onnxruntime"`: each node that is left to it runs in an ONNX Runtime session of its own."""

from typing import Any

import numpy as np

from . import _native
from ._arrays import to_numpy
from ._custom_ops import native_type
from ._errors import Error, InvalidError
from ._specs import specs_of

# The size that stands for a dynamic one, when only a run can tell a result's rank.
PROBED_SIZE = 8


class NodeSession:
    def __init__(self, fields: tuple[str, str, bytes]) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise Error('fallback="onnxruntime" needs ONNX Runtime: pip install onnxruntime') from None
        self.op = fields[0]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Its idle threads would take the cores from ours.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self.session = onnxruntime.InferenceSession(fields[2], options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise InvalidError(f"ONNX Runtime cannot run {self.op!r} either: {str(error)!r}") from None
        self.names = [value.name for value in self.session.get_inputs()]

    def run(self, arrays: list[Any]) -> list[Any]:
        try:
            return list(self.session.run(None, dict(zip(self.names, arrays, strict=True))))
        except Exception as error:
            raise InvalidError(f"ONNX Runtime failed in {self.op!r}: {str(error)!r}") from None

    def __call__(self, inputs: list[Any], allocate: Any, _stream: int) -> None:
        for position, result in enumerate(self.run([to_numpy(array) for array in inputs])):
            to_numpy(allocate(position, result.shape))[...] = result


def shape_rule(fields: tuple[str, str, bytes], rows: list[Any]) -> list[Any]:
    node = NodeSession(fields)
    outputs = node.session.get_outputs()
    for output in outputs:
        if not output.type.startswith("tensor(") or output.type == "tensor(string)":
            raise InvalidError(
                f"{node.op!r} gives a {output.type}, but only numeric tensors can pass between ONNX Runtime and an "
                "engine. Name a tensor before that node in `outputs`, or one after it in `inputs`."
            )
    shapes = [output.shape for output in outputs]
    # An unknown rank looks like that of a scalar.
    if not all(shapes):
        specs = specs_of(rows)
        ones = [np.ones([PROBED_SIZE if isinstance(n, str) else n for n in spec.shape], spec.dtype) for spec in specs]
        shapes = [shape or [None] * np.ndim(result) for shape, result in zip(shapes, node.run(ones), strict=True)]
    names = [output.type.removeprefix("tensor(").removesuffix(")") for output in outputs]
    dtypes = [{"float": "float32", "double": "float64"}.get(name, name) for name in names]
    return [native_type(pair) for pair in zip(dtypes, shapes, strict=True)]


def offer_onnxruntime(native: _native.Config) -> None:
    """The library takes the offer only where `fallback` asks for it, which a load learns from the file."""
    native.add_custom_op("*", shape_rule, NodeSession, None)
