"""`fallback="onnxruntime"`: each node that is left to it runs in an ONNX Runtime session of its own."""

from typing import Any

import numpy as np

from ._custom_ops import CustomNode, ResultType
from ._errors import InvalidError
from ._specs import TensorSpec, ones_like


class OnnxRuntimeNode:
    def __init__(self, node: CustomNode) -> None:
        import onnxruntime

        # Not the name that `tensorkiln.onnxruntime.patch` replaces.
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

        self.op = node.op
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Its idle threads would take the cores from ours.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = InferenceSession(node.onnx, options, providers=["CPUExecutionProvider"])
        self.names = [value.name for value in self.session.get_inputs()]

    def run(self, arrays: list[Any]) -> list[Any]:
        return list(self.session.run(None, dict(zip(self.names, arrays, strict=True))))

    def result_types(self, specs: list[TensorSpec]) -> list[ResultType]:
        outputs = self.session.get_outputs()
        for output in outputs:
            if not output.type.startswith("tensor(") or output.type == "tensor(string)":
                raise InvalidError(
                    f"{self.op!r} gives a {output.type}, but only numeric tensors can pass between ONNX Runtime and an "
                    "engine. Name a tensor before that node in `outputs`, or one after it in `inputs`."
                )
        shapes = [output.shape for output in outputs]
        # An unknown rank looks like that of a scalar.
        if not all(shapes):
            shapes = [
                shape or [None] * np.ndim(result)
                for shape, result in zip(shapes, self.run(ones_like(specs)), strict=True)
            ]
        names = [output.type.removeprefix("tensor(").removesuffix(")") for output in outputs]
        dtypes = [{"float": "float32", "double": "float64"}.get(name, name) for name in names]
        return list(zip(dtypes, shapes, strict=True))
