"""A module's conditions on sizes, of which an export follows one branch, and its assertions. The engine checks both."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from onnxscript import ir
from torch.fx.experimental.sym_node import SymNode
from torch.onnx._internal.exporter import _core, _fx_passes

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# These only pass a question about a size on.
MESSENGERS = ("__init__.py", "_tensor.py", "fx/experimental/sym_node.py", "fx/experimental/symbolic_shapes.py")
TRACER = "_dynamo/variables/"  # Asks in the module's place, if the exporter has to trace it.
QUESTIONS = ("is_same_size",)  # These hand the answer to the module.

# SymPy's and PyTorch's functions of integers and truth values, by name, as ONNX ops.
OPS = {
    "Add": "Add",
    "Mul": "Mul",
    "Min": "Min",
    "Max": "Max",
    "Mod": "Mod",
    "PythonMod": "Mod",
    "And": "And",
    "Or": "Or",
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
}


def is_asked_by_module(frame: FrameType | None, ignored_files: tuple[str, ...]) -> bool:
    """PyTorch's own questions choose strides and kernels, and do not change what an op means."""
    while frame is not None and frame.f_code.co_filename.startswith(TORCH_FOLDER):
        file = frame.f_code.co_filename.removeprefix(TORCH_FOLDER)
        if file not in MESSENGERS:
            return file.startswith(TRACER) or frame.f_code.co_name in QUESTIONS
        frame = frame.f_back
    return frame is None or not frame.f_code.co_filename.endswith(ignored_files)


@contextmanager
def recorded_conditions(ignored_files: tuple[str, ...] = ()) -> Iterator[list[Any]]:
    """Gathers SymPy formulas that hold for the traced path. PyTorch's guards mix them with those of its own."""
    conditions: list[Any] = []

    def recording(method: Any, is_number: bool) -> Any:
        @functools.wraps(method)
        def record(node: Any, *arguments: Any) -> Any:
            answer = method(node, *arguments)
            # A size that is made a plain number is fixed in the graph, whoever asks.
            if is_number:
                conditions.append(sympy.Eq(node._expr, answer))
            elif is_asked_by_module(sys._getframe(1), ignored_files):
                conditions.append(node._expr if answer else sympy.Not(node._expr))
            return answer

        return record

    originals = {name: getattr(SymNode, name) for name in ("guard_bool", "expect_true", "guard_int", "guard_float")}
    try:
        for name, method in originals.items():
            setattr(SymNode, name, recording(method, name in ("guard_int", "guard_float")))
        yield conditions
    finally:
        for name, method in originals.items():
            setattr(SymNode, name, method)


@contextmanager
def recorded_assertions() -> Iterator[list[tuple[str, str]]]:
    """Gathers the assertions on values that the exporter drops, each as its condition's name and its message."""
    assertions: list[tuple[str, str]] = []
    remove, convert = _fx_passes.remove_assertion_nodes, _core.onnxscript_apis.convert_version

    def record(traced: Any) -> Any:
        for part in traced.modules():
            for node in part.graph.nodes:
                if getattr(node.target, "overloadpacket", None) is not torch.ops.aten._assert_async:
                    continue
                if part is not traced:
                    raise NotImplementedError("an assertion inside a branch or a loop would be lost; use torch.compile")
                assertions.append((node.args[0].name, node.args[1] if len(node.args) > 1 else "a value is not zero"))
        return remove(traced)

    def convert_with_conditions(model: Any, version: int) -> Any:
        """Converting drops the nodes that lead to no output."""
        values, count = ir.convenience.create_value_mapping(model.graph), len(model.graph.outputs)
        model.graph.outputs.extend(values[name] for name in dict(assertions))
        model = convert(model, version)
        while len(model.graph.outputs) > count:
            model.graph.outputs.pop()
        return model

    with (
        mock.patch.object(_fx_passes, "remove_assertion_nodes", record),
        mock.patch.object(_core.onnxscript_apis, "convert_version", convert_with_conditions),
    ):
        yield assertions


class ConditionWriter:
    """Adds conditions to an exported model, as nodes that the ONNX reader turns into guards."""

    def __init__(self, program: Any) -> None:
        self._model, self._graph = program.model, program.model.graph
        inputs = {value.name: value for value in self._graph.inputs}
        # For each symbol: an input, its axis, and the example's size.
        self._sizes = {
            str(size.node._expr): (inputs[node.name], axis, size.node.hint)
            for node in program.exported_program.graph.find_nodes(op="placeholder")
            if node.name in inputs and isinstance(node.meta.get("val"), torch.Tensor)
            for axis, size in enumerate(node.meta["val"].shape)
            if isinstance(size, torch.SymInt)
        }

    def require(self, condition: Any) -> str | None:
        """Returns the condition in the user's terms, unless it is not about the inputs' sizes."""
        symbols = sorted(condition.free_symbols, key=str)
        if not symbols or any(str(symbol) not in self._sizes for symbol in symbols):
            return None
        try:
            truth = self._value(condition)
        except NotImplementedError:
            condition = sympy.And(*(sympy.Eq(symbol, self._sizes[str(symbol)][2]) for symbol in symbols))
            truth = self._value(condition)
        places = {symbol: self._sizes[str(symbol)] for symbol in symbols}
        names = {symbol: sympy.Symbol(f"{value.name}.shape[{axis}]") for symbol, (value, axis, _) in places.items()}
        with sympy.evaluate(False):
            text = str(condition.xreplace(names))
        reason = (
            f"the PyTorch module's Python code was exported for {text}, so build again with an example of this size"
        )
        self._check_outputs(truth, reason=reason)
        return text

    def keep_assertion(self, name: str, message: str) -> None:
        """`name` is that of the traced node whose one element must not be zero."""
        truth = ir.convenience.create_value_mapping(self._graph)[name]
        self._check_outputs(truth, reason=f"the PyTorch module asserts: {message}", on_data=1)

    def _check_outputs(self, truth: Any, **attributes: Any) -> None:
        self._model.opset_imports["tensorkiln"] = 1
        for index, output in enumerate(self._graph.outputs):
            checked = self._node("Require", output, truth, domain="tensorkiln", **attributes)
            checked.name, output.name = output.name, checked.name
            checked.type, checked.shape = output.type, output.shape
            self._graph.outputs[index] = checked

    def _node(self, op: str, *inputs: Any, domain: str = "", **attributes: Any) -> Any:
        name = f"size_condition_{len(self._graph)}"
        node = ir.node(op, inputs, attributes, domain=domain, name=name, outputs=[ir.Value(name=name)])
        self._graph.append(node)
        return node.outputs[0]

    def _value(self, formula: Any) -> Any:
        kind, parts = type(formula).__name__, formula.args
        if formula.is_Integer:
            return self._node("Constant", value_int=int(formula))
        if formula.is_Symbol:
            value, axis, _ = self._sizes[str(formula)]
            return self._node("Gather", self._node("Shape", value), self._node("Constant", value_int=axis))
        if kind in OPS:
            return functools.reduce(functools.partial(self._node, OPS[kind]), map(self._value, parts))
        if kind == "Unequality":
            return self._node("Not", self._node("Equal", *map(self._value, parts)))
        if kind == "Not":
            return self._node("Not", self._value(parts[0]))
        if kind in ("FloorDiv", "CleanDiv"):
            return self._floor_quotient(*parts)
        if kind == "FloorToInt" and type(parts[0]).__name__ == "IntTrueDiv":
            return self._floor_quotient(*parts[0].args)
        if kind == "CeilToInt" and type(parts[0]).__name__ == "IntTrueDiv":
            return self._node("Neg", self._floor_quotient(-parts[0].args[0], parts[0].args[1]))
        if kind == "Pow" and parts[1].is_Integer and parts[1] > 0:
            return functools.reduce(functools.partial(self._node, "Mul"), [self._value(parts[0])] * int(parts[1]))
        raise NotImplementedError(kind)

    def _floor_quotient(self, dividend: Any, divisor: Any) -> Any:
        a, b = self._value(dividend), self._value(divisor)
        return self._node("Div", self._node("Sub", a, self._node("Mod", a, b)), b)
