"""`fallback="paddle"`: each node that is left to it becomes a program of its own, which Paddle Inference runs."""

import itertools
import json
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ._custom_ops import CustomNode, ResultType
from ._errors import InvalidError
from ._specs import TensorSpec, ones_like

# Each type's name in PIR and its number in a legacy program.
TYPES = {
    "bool": ("bool", 0),
    "int16": ("i16", 1),
    "int32": ("i32", 2),
    "int64": ("i64", 3),
    "float16": ("f16", 4),
    "float32": ("f32", 5),
    "float64": ("f64", 6),
    "uint8": ("ui8", 20),
    "int8": ("i8", 21),
}
COMPLEX_TAGS = ('"0.t_c64"', '"0.t_c128"')
# Paddle Inference refuses a program without parameters, so each has one float that nothing reads. This is its record.
UNUSED_PARAMETER = bytes(16) + b"\4\0\0\0\x08\5\x10\1" + bytes(4)
Source = Mapping[str, Any]


def pir_type(dtype: str, rank: int) -> dict[str, Any]:
    return {"#": "0.t_dtensor", "D": [{"#": f"0.t_{TYPES[dtype][0]}"}, [-1] * rank, "NCHW", [], 0]}


def pir_program(source: Source, arrays: list[Any]) -> bytes:
    op, numbers = source["node"]["op"], itertools.count(1)
    ops: list[dict[str, Any]] = []

    def add(name: str, operands: list[Any], types: list[Any], /, **attributes: tuple[str, Any]) -> list[Any]:
        results = [{"%": next(numbers), "TT": each} for each in types]
        listed = [{"N": key, "AT": {"#": kind, "D": value}} for key, (kind, value) in attributes.items()]
        ops.append({"#": name, "A": listed, "I": [{"%": each["%"]} for each in operands], "O": results, "OA": []})
        return results

    unused = {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, [1], "NCHW", [], 0]}
    ops.append({"#": "p", "A": [0, 1, 1, "unused"], "O": {"%": next(numbers), "TT": unused}, "OA": [1, 0, 1]})
    fed, operands = enumerate(arrays), []
    for group, is_list in zip(source["operands"], source["node"]["lists"], strict=True):
        values = []
        for index, array in itertools.islice(fed, len(group)):
            values += add(
                "1.data",
                [],
                [pir_type(array.dtype.name, array.ndim)],
                name=("0.a_str", f"input{index}"),
                shape=("1.a_intarray", [-1] * array.ndim),
                dtype=("1.a_dtype", array.dtype.name),
                place=("1.a_place", [0, 0, ""]),
            )
        if is_list:
            values = add("0.combine", values, [{"#": "0.t_vec", "D": [each["TT"] for each in values]}])
        operands += values or [{"%": 0}]
    whole = add(op["#"], operands, [result["TT"] for result in op["O"]])
    ops[-1]["A"] = op["A"]
    results = []
    for result in whole:
        results += add("0.split", [result], result["TT"]["D"]) if result["TT"]["#"] == "0.t_vec" else [result]
    needed = [result for result, each in zip(results, source["results"], strict=True) if each["needed"]]
    for column, result in enumerate(needed):
        add("1.fetch", [result], [result["TT"]], name=("0.a_str", f"output{column}"), col=("0.a_i32", column))
    program = {"regions": [{"#": "region_0", "blocks": [{"#": "block_0", "args": [], "ops": ops}]}]}
    header = {"magic": "pir", "version": source["node"]["pir_version"], "trainable": True}
    return json.dumps({"base_code": header, "program": program}).encode()


def legacy_program(source: Source, arrays: list[Any]) -> bytes:
    from paddle.base.proto import framework_pb2 as proto

    program = proto.ProgramDesc(version={"version": source["node"]["version"]})
    block = program.blocks.add(idx=0, parent_idx=-1)

    def declare(name: str, dtype: str = "float32", rank: int = 1) -> str:
        variable = block.vars.add(name=name)
        # Field 3 and kind 7 are the dense tensor, which Paddle 3 renamed.
        variable.type.type = 7
        tensor = getattr(variable.type, proto.VarType.DESCRIPTOR.fields_by_number[3].name).tensor
        tensor.data_type, tensor.dims[:] = TYPES[dtype][1], [-1] * rank
        return name

    def add_port(kind: str, name: str, column: int) -> None:
        source_name, target = (kind, name) if kind == "feed" else (name, kind)
        block.ops.add(
            type=kind,
            inputs=[{"parameter": "X", "arguments": [source_name]}],
            outputs=[{"parameter": "Out", "arguments": [target]}],
            attrs=[{"name": "col", "type": proto.INT, "i": column}],
        )

    block.vars.add(name="feed", type={"type": proto.VarType.FEED_MINIBATCH}, persistable=True)
    block.vars.add(name="fetch", type={"type": proto.VarType.FETCH_LIST}, persistable=True)
    declare("unused")
    block.vars[-1].persistable = True
    inputs, outputs = {}, {}
    for index, (operand, array) in enumerate(zip(itertools.chain(*source["operands"]), arrays, strict=True)):
        inputs[operand["name"]] = declare(f"input{index}", array.dtype.name, array.ndim)
        add_port("feed", f"input{index}", index)
    op = block.ops.add()
    op.ParseFromString(bytes.fromhex(source["node"]["op"]))
    declared = {result["name"]: result for result in source["results"]}
    for slot in op.inputs:
        slot.arguments[:] = [inputs[name] for name in slot.arguments if name in inputs]
    for slot in op.outputs:
        for position, name in enumerate(slot.arguments):
            result = declared.get(name, {"dtype": "float32", "shape": None})
            outputs[name] = inputs.get(name) or declare(
                f"output{len(block.vars)}", result["dtype"], len(result["shape"] or ())
            )
            slot.arguments[position] = outputs[name]
    for attribute in op.attrs:
        if attribute.HasField("var_name"):
            attribute.var_name = inputs[attribute.var_name]
        attribute.vars_name[:] = [inputs[name] for name in attribute.vars_name]
    for column, result in enumerate(each for each in source["results"] if each["needed"]):
        add_port("fetch", outputs[result["name"]], column)
    return bytes(program.SerializeToString())


class PaddleNode:
    def __init__(self, node: CustomNode) -> None:
        from paddle import inference

        self.inference = inference
        self.source = json.loads(node.source)
        if any(tag in json.dumps(self.source["node"]) for tag in COMPLEX_TAGS):
            raise InvalidError("It gives complex numbers, which cannot pass to or from the fallback.")
        self.predictor: Any = None
        self.turn = threading.Lock()

    def make_predictor(self, arrays: list[Any]) -> Any:
        is_pir = "pir_version" in self.source["node"]
        with tempfile.TemporaryDirectory() as folder:
            program, parameters = (
                Path(folder, "node.json" if is_pir else "node.pdmodel"),
                Path(folder, "node.pdiparams"),
            )
            program.write_bytes((pir_program if is_pir else legacy_program)(self.source, arrays))
            parameters.write_bytes(UNUSED_PARAMETER)
            config = self.inference.Config(str(program), str(parameters))
            config.disable_glog_info()
            config.disable_mkldnn()
            config.switch_ir_optim(False)
            return self.inference.create_predictor(config)

    def run(self, arrays: list[Any]) -> list[Any]:
        """A result that nothing reads, which Paddle may never compute, is given as empty."""
        with self.turn:
            predictor = self.predictor = self.predictor or self.make_predictor(arrays)
            for index, array in enumerate(arrays):
                predictor.get_input_handle(f"input{index}").copy_from_cpu(array)
            predictor.run()
            made = iter([predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()])
        return [
            self.as_declared(next(made), each) if each["needed"] else np.zeros(0, "float32")
            for each in self.source["results"]
        ]

    @staticmethod
    def as_declared(array: Any, result: Source) -> Any:
        """Programs from before Paddle had scalars declare them as vectors of one."""
        return array.reshape(1) if array.ndim == 0 and result["shape"] == [1] else array

    def result_types(self, specs: list[TensorSpec]) -> list[ResultType]:
        """The program's own, with every size open if the user has changed the operands' shapes."""
        fits = all(
            len(spec.shape) == len(each["shape"] or ())
            and all(declared in (-1, size) for declared, size in zip(each["shape"], spec.shape, strict=True))
            for each, spec in zip(itertools.chain(*self.source["operands"]), specs, strict=True)
        )
        ones = ones_like(specs)
        self.predictor = self.make_predictor(ones)
        dtypes = [each["dtype"] if each["needed"] else "float32" for each in self.source["results"]]
        # A program may declare integer results as floats, so a run is asked. Made-up indices could crash a kernel.
        if len(specs) == 1 or all(spec.dtype.kind == "f" for spec in specs):
            with suppress(ValueError, RuntimeError, OSError):
                dtypes = [result.dtype for result in self.run(ones)]
        return [
            (dtype, [size if fits and size > 0 else None for size in each["shape"] or ()] if each["needed"] else [0])
            for dtype, each in zip(dtypes, self.source["results"], strict=True)
        ]
