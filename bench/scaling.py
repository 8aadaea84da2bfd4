"""Shows how build time and memory grow with the number of nodes, for graphs of several kinds.

python bench/scaling.py [NODES ...]
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from cpu import peak_mebibytes
from onnx import NodeProto, TensorProto, helper, numpy_helper

import tensorkiln

Block = Callable[[str, str, str], list[NodeProto]]
node = helper.make_node

# Each block maps x to y, and may use the weight w.
BLOCKS: dict[str, Block] = {
    "element-wise chain": lambda x, w, y: [node("Tanh", [x], [f"{y}t"]), node("Add", [f"{y}t", x], [y])],
    "residual layers": lambda x, w, y: [
        node("MatMul", [x, w], [f"{y}m"]),
        node("Relu", [f"{y}m"], [f"{y}r"]),
        node("Add", [f"{y}r", x], [f"{y}a"]),
        node("Softmax", [f"{y}a"], [y]),
    ],
    "shape arithmetic": lambda x, w, y: [
        node("Shape", [x], [f"{y}s"]),
        node("Transpose", [x], [f"{y}t"]),
        node("Reshape", [f"{y}t", f"{y}s"], [y]),
    ],
    "branches of one input": lambda x, w, y: [node("MatMul", ["v0", w], [f"{y}m"]), node("Max", [f"{y}m", x], [y])],
}


def make_model(kind: str, node_count: int) -> bytes:
    count = node_count // len(BLOCKS[kind]("x", "w", "y"))
    random = np.random.default_rng(0)
    graph = helper.make_graph(
        [each for i in range(count) for each in BLOCKS[kind](f"v{i}", f"w{i}", f"v{i + 1}")],
        kind,
        [helper.make_tensor_value_info("v0", TensorProto.FLOAT, ["batch", 8])],
        [helper.make_empty_tensor_value_info(f"v{count}")],
        [numpy_helper.from_array(random.standard_normal((8, 8), np.float32), f"w{i}") for i in range(count)],
    )
    for index, each in enumerate(graph.node):
        each.name = f"node{index}"
    return bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString())


def with_many_inputs(count: int) -> bytes:
    """A sum of inputs that each have an unnamed batch size."""
    names = [f"x{i}" for i in range(count)]
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 8]) for name in names]
    graph = helper.make_graph([node("Sum", names, ["y"])], "sum", inputs, [helper.make_empty_tensor_value_info("y")])
    return bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString())


def measure(model: bytes) -> tuple[float, float]:
    """Processor seconds, and the growth of the process's peak memory."""
    before, start = peak_mebibytes(), time.process_time()
    engine = tensorkiln.build(model, device="cpu", threads=1)
    engine.run([np.ones((2, 8), np.float32)] * len(engine.inputs))
    return time.process_time() - start, peak_mebibytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[3000, 30000])
    counts = parser.parse_args().nodes
    print("| Graph | " + " | ".join(f"{count:,} nodes" for count in counts) + " |")
    for kind in BLOCKS:
        cells = []
        for count in counts:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                seconds, mebibytes = fresh_process.submit(measure, make_model(kind, count)).result()
            cells.append(f"{seconds:.2f} s, {mebibytes:.0f} MiB")
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)
    for count in (20, 200):
        print(f"{count} inputs with unnamed batch sizes: {measure(with_many_inputs(count))[0]:.3f} s")


if __name__ == "__main__":
    main()
