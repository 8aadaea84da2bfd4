"""Finds the parts of a flat signature that become engines."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import tensorflow as tf

from . import _native
from ._config import Config
from ._tensorflow_graph import (
    FlatSignature,
    constant_node,
    control_inputs,
    data_inputs,
    make_node,
    needed_nodes,
    producer_of,
    tensors_at,
    with_inputs,
)

logger = logging.getLogger("tensorkiln")
NUMERIC_TYPES = {tf.bool, tf.bfloat16, tf.float16, tf.float32, tf.float64} | {
    tf.as_dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# What follows one of these may be skipped or repeated, so it cannot share an op with what does not.
TF1_CONTROL_FLOW = {
    prefix + op for prefix in ("", "Ref") for op in ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
}
NOT_COUNTED = {"Identity", "IdentityN", "Snapshot", "StopGradient"}


def names_node(pattern: str, node: Any) -> bool:
    return pattern in (node.name, node.op) or fnmatchcase(node.name, pattern)


def squeezes_every_axis(node: Any) -> bool:
    return node.op == "Squeeze" and not ("squeeze_dims" in node.attr and node.attr["squeeze_dims"].list.i)


@dataclass
class Segment:
    """`model` is a GraphDef of `nodes`, with the edges that are `outputs`, and a placeholder for each of `inputs`."""

    nodes: list[Any]
    inputs: dict[str, str]  # The edge behind each placeholder's tensor.
    outputs: list[str]
    model: bytes


class Segmenter:
    def __init__(
        self, flat: FlatSignature, values: Mapping[str, Any], operations: Mapping[str, Any], config: Config
    ) -> None:
        self.flat, self.values, self.operations, self.config = flat, values, operations, config
        self.order = needed_nodes(flat.nodes, flat.outputs + flat.effects)
        self.readers: dict[str, list[Any]] = defaultdict(list)
        for node in self.order:
            for edge in data_inputs(node):
                self.readers[edge].append(node)
        supported = {op for model_format, op in _native.supported_ops() if model_format == "TensorFlow"}
        awaited = {producer_of(edge) for node in self.order for edge in control_inputs(node)}
        awaited |= set(map(producer_of, flat.effects))
        self.claimed = {
            node.name
            for node in self.order
            if node.name in values or (node.op in supported and node.name not in awaited and self.is_plain(node))
        }
        self.constants: set[str] = set()

    def is_plain(self, node: Any) -> bool:
        operation = self.operations[node.name]
        return (
            not node.op.startswith("Placeholder")
            and node.op not in TF1_CONTROL_FLOW
            and not operation.op_def.is_stateful
            and not self.may_change_rank(node)
            and all(tensor.dtype in NUMERIC_TYPES for tensor in (*operation.inputs, *operation.outputs))
            and not any(names_node(pattern, node) for pattern in self.config.exclude or ())
        )

    def may_change_rank(self, node: Any) -> bool:
        """A Squeeze without axes may, by a size that only the run knows. An engine's tensors have one rank."""
        if squeezes_every_axis(node):
            return not self.operations[node.name].inputs[0].shape.is_fully_defined()
        bodies = self.flat.graph_def([node]).library.function if node.op.endswith(("If", "While")) else ()
        return any(squeezes_every_axis(inner) for body in bodies for inner in body.node_def)

    def leave(self, node: Any, reason: str) -> None:
        logger.info("node %r (%s) is left to TensorFlow: %s", node.name, node.op, reason)
        self.claimed.discard(node.name)

    def sources(self, node: Any) -> list[str]:
        """The nodes that it must follow. Constants are copied into each engine that needs them."""
        return [name for name in map(producer_of, node.input) if name not in self.constants]

    def lacks_rank(self, edge: str) -> bool:
        return producer_of(edge) not in self.constants and tensors_at(self.operations, [edge])[0].shape.rank is None

    def find_stages(self) -> dict[str, int]:
        """The model runs in stages: engines in the even ones, and TensorFlow's nodes in the odd ones."""
        self.constants = set()
        stages: dict[str, int] = {}
        for node in self.order:
            if node.name in self.claimed and (
                node.name in self.values or all(producer_of(edge) in self.constants for edge in data_inputs(node))
            ):
                self.constants.add(node.name)
                continue
            for edge in data_inputs(node):
                if node.name in self.claimed and producer_of(edge) not in self.claimed and self.lacks_rank(edge):
                    self.leave(node, f"the rank of {edge!r} is unknown")
            stage = max((stages.get(name, 0) for name in self.sources(node)), default=0)
            stages[node.name] = stage + ((stage % 2 == 0) != (node.name in self.claimed))
        # Each node then moves as late as it can, so that the arithmetic on shapes joins the nodes that it serves.
        for node in reversed(self.order):
            if node.name in self.claimed and node.name not in self.constants:
                readers = [reader for edge in self.results(node) for reader in self.readers[edge]]
                stages[node.name] = min((stages[each.name] // 2 * 2 for each in readers), default=stages[node.name])
        return stages

    def results(self, node: Any) -> list[str]:
        return [f"{node.name}:{index}" for index in range(len(self.operations[node.name].outputs))]

    def find_groups(self) -> list[list[Any]]:
        """The connected sets of claimed nodes that share a stage and lie behind the same TF 1 control flow."""
        stages = self.find_stages()
        guards: dict[str, frozenset[str]] = {}
        parents: dict[str, str] = {}

        def root(name: str) -> str:
            while parents[name] != name:
                parents[name] = parents[parents[name]]
                name = parents[name]
            return name

        for node in self.order:
            guards[node.name] = frozenset().union(
                *(
                    {edge} if self.flat.nodes[name].op in TF1_CONTROL_FLOW else guards[name]
                    for edge, name in zip(node.input, map(producer_of, node.input), strict=True)
                    if name not in self.constants
                )
            )
            if node.name in self.claimed and node.name not in self.constants:
                parents[node.name] = node.name
                for name in parents.keys() & self.sources(node):
                    if (stages[name], guards[name]) == (stages[node.name], guards[node.name]):
                        parents[root(name)] = root(node.name)
        groups = defaultdict(list)
        for node in self.order:
            if node.name in parents:
                groups[root(node.name)].append(node)
        return list(groups.values())

    def segment_of(self, nodes: list[Any]) -> Segment:
        inside = {node.name for node in nodes}
        read = dict.fromkeys(edge for node in nodes for edge in data_inputs(node) if producer_of(edge) not in inside)
        names = {edge: edge.removesuffix(":0").replace(":", "__") for edge in read}
        fed = [edge for edge in read if producer_of(edge) not in self.constants]
        body = [
            make_node(
                names[edge],
                "Placeholder",
                dtype={"type": tensor.dtype.as_datatype_enum},
                shape={"shape": tensor.shape.as_proto()},
            )
            for edge, tensor in zip(fed, tensors_at(self.operations, fed), strict=True)
        ]
        copies = {
            name: constant_node(name, self.values[name].numpy())
            if name in self.values
            else with_inputs(self.flat.nodes[name], data_inputs(self.flat.nodes[name]))
            for name in self.constants_behind([edge for edge in read if edge not in fed])
        }
        body += copies.values()
        body += [
            with_inputs(node, [names[edge] if edge in fed else edge for edge in data_inputs(node)]) for node in nodes
        ]
        outputs = [
            edge
            for node in nodes
            for edge in self.results(node)
            if edge in self.flat.outputs or any(reader.name not in inside for reader in self.readers[edge])
        ]
        model = self.flat.graph_def(body).SerializeToString(deterministic=True)
        return Segment(nodes, {f"{names[edge]}:0": edge for edge in fed}, outputs, model)

    def constants_behind(self, edges: list[str]) -> list[str]:
        names: dict[str, None] = {}
        pending = list(edges)
        while pending:
            name = producer_of(pending.pop())
            if name not in names and name not in self.values:
                pending += data_inputs(self.flat.nodes[name])
            names[name] = None
        return list(names)

    def holds(self, segment: Segment) -> bool:
        """If not, leaves to TensorFlow the nodes that are at fault."""
        for edge in filter(self.lacks_rank, segment.inputs.values()):
            for node in self.readers[edge]:
                if any(node is member for member in segment.nodes):
                    self.leave(node, f"the rank of {edge!r} is unknown")
            return False
        problem, name = _native.survey(segment.model, Config(outputs=segment.outputs)._to_native())
        if problem:
            for node in [self.flat.nodes[name]] if name in self.claimed else segment.nodes:
                self.leave(node, problem)
        return not problem

    def run(self) -> list[Segment]:
        """Leaving a node changes the others' boundaries, so this repeats until every segment holds."""
        while True:
            groups = self.find_groups()
            least = max(self.config.min_segment_size, 1)
            groups = [nodes for nodes in groups if sum(node.op not in NOT_COUNTED for node in nodes) >= least]
            segments = [self.segment_of(nodes) for nodes in groups]
            if all([self.holds(segment) for segment in segments]):
                return segments
