"""`fallback="mxnet"`: each node that is left to it becomes a symbol of its own."""

import json
import threading
from typing import Any

from ._custom_ops import CustomNode, ResultType
from ._specs import TensorSpec, ones_like

# MXNet's inference works on numbers, so a result's sizes are told apart by asking at several. Each pair is the first
# dynamic size and the step to the next; the steps are dropped where an op needs those sizes equal.
PROBES = ((48, 48), (240, 48), (1008, 48))
# MXNet's Python API serves one thread at a time.
_turn = threading.Lock()


class MxnetNode:
    def __init__(self, node: CustomNode) -> None:
        import mxnet

        self.mxnet = mxnet
        source = json.loads(node.source)
        self.count = len(source["results"])
        self.names = [f"input{index}" for index in range(len(source["operands"]))]
        nodes = [{"op": "null", "name": name, "inputs": []} for name in self.names]
        nodes.append(source["node"]["node"] | {"inputs": [[index, 0, 0] for index in range(len(nodes))]})
        graph = {
            "nodes": nodes,
            "arg_nodes": list(range(len(self.names))),
            "heads": [[len(self.names), index, 0] for index in range(self.count)],
            "attrs": {"mxnet_version": ["int", source["node"]["version"]]},
        }
        with _turn:
            self.symbol = mxnet.sym.load_json(json.dumps(graph))

    def run(self, arrays: list[Any]) -> list[Any]:
        with _turn:
            fed = {name: self.mxnet.nd.array(x, dtype=x.dtype) for name, x in zip(self.names, arrays, strict=True)}
            executor = self.symbol.bind(self.mxnet.cpu(), fed, grad_req="null", aux_states=fed)
            return [result.asnumpy() for result in executor.forward()]

    def shapes_at(self, specs: list[TensorSpec], sizes: dict[str, int]) -> list[tuple[int, ...]] | None:
        shapes = {
            name: tuple(sizes[n] if isinstance(n, str) else n for n in spec.shape)
            for name, spec in zip(self.names, specs, strict=True)
        }
        try:
            with _turn:
                found: list[tuple[int, ...]] | None = self.symbol.infer_shape_partial(**shapes)[1]
        except self.mxnet.MXNetError:
            return None
        return found if found and all(shape and all(shape) for shape in found) else None

    def result_types(self, specs: list[TensorSpec]) -> list[ResultType]:
        names = list(dict.fromkeys(n for spec in specs for n in spec.shape if isinstance(n, str)))
        for is_spread in (True, False):
            trials = [{name: first + is_spread * step * i for i, name in enumerate(names)} for first, step in PROBES]
            found = [shapes for sizes in trials if (shapes := self.shapes_at(specs, sizes))]
            if len(found) == len(trials):
                break
        else:
            # The data decide, so only a run can tell even the ranks.
            return [(result.dtype, [None] * result.ndim) for result in self.run(ones_like(specs))]

        def size_of(seen: tuple[int, ...]) -> int | str | None:
            if len(set(seen)) == 1:
                return seen[0]
            follows = [name for name in names if seen == tuple(sizes[name] for sizes in trials)]
            return follows[0] if len(follows) == 1 else None

        with _turn:
            dtypes = self.symbol.infer_type(**{n: spec.dtype for n, spec in zip(self.names, specs, strict=True)})[1]
        by_result = zip(*found, strict=True)
        return [
            (dtype, [size_of(seen) for seen in zip(*shapes, strict=True)])
            for dtype, shapes in zip(dtypes, by_result, strict=True)
        ]
