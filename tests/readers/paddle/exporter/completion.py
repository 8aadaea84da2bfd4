"""Gives random weights to the public programs that have none, and records what Paddle then answers."""

import json
import shutil
import struct

import numpy as np
from paddle.base.proto import framework_pb2
from recording import generator, pictures, record, run_saved

PROGRAMS = {
    "paddle_pir_ocr/PP-LCNet_x1_0_doc_ori_infer/inference.json": (224, 224),
    "paddle_pir_ocr/PP-OCRv5_server_det_infer/inference.json": (96, 128),
    "paddle_pir_ocr/PP-OCRv5_server_rec_infer/inference.json": (48, 160),
    "paddle_legacy_ocr/ch_PP-OCRv4_det_infer/inference.pdmodel": (96, 128),
    "paddle_legacy_ocr/ch_PP-OCRv4_rec_infer/inference.pdmodel": (48, 160),
}


def parameter_shapes(program):
    if program.suffix == ".json":
        ops = json.loads(program.read_text())["program"]["regions"][0]["blocks"][0]["ops"]
        return {op["A"][3]: op["O"]["TT"]["D"][1] for op in ops if op["#"] == "p"}
    variables = framework_pb2.ProgramDesc.FromString(program.read_bytes()).blocks[0].vars
    dense = framework_pb2.VarType.DENSE_TENSOR
    return {v.name: v.type.dense_tensor.tensor.dims for v in variables if v.persistable and v.type.type == dense}


def random_record(random, name, shape):
    if len(shape) > 1:
        value = random.normal(0, (shape[0] if len(shape) == 2 else np.prod(shape[1:])) ** -0.5, shape)
    else:
        # Scales and variances; then biases and means.
        value = random.uniform(0.8, 1.4, shape) if ".w_0" in name or ".w_2" in name else random.normal(0, 0.1, shape)
    kind = framework_pb2.VarType.TensorDesc(data_type=framework_pb2.VarType.FP32, dims=shape).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(kind)) + kind + value.astype(np.float32).tobytes()


def complete_corpus(folder, corpus):
    for path, size in PROGRAMS.items():
        target, random = folder / path.split("/")[1], generator(path)
        target.mkdir(parents=True)
        program = target / path.split("/")[2]
        shutil.copyfile(corpus / path, program)
        records = (random_record(random, name, shape) for name, shape in sorted(parameter_shapes(program).items()))
        program.with_suffix(".pdiparams").write_bytes(b"".join(records))
        inputs = {"x": pictures(random, 2, 3, *size)}
        record(target, inputs, run_saved(program, inputs))
