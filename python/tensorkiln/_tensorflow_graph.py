"""A SavedModel's signature as one flat graph, with its calls inlined."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph_def

from ._errors import InvalidError

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
VARIABLE_READS = ("ReadVariableOp", "ResourceGather")


def producer_of(edge: str) -> str:
    """The node at the start of an edge: "node:1", or "^node" for one that only orders."""
    return edge.removeprefix("^").partition(":")[0]


def data_inputs(node: Any) -> list[str]:
    return [edge if ":" in edge else f"{edge}:0" for edge in node.input if not edge.startswith("^")]


def control_inputs(node: Any) -> list[str]:
    return [edge for edge in node.input if edge.startswith("^")]


def make_node(name: str, op: str, inputs: Iterable[str] = (), /, **attributes: Any) -> Any:
    """Each attribute is an AttrValue, or its fields."""
    return tf.compat.v1.NodeDef(name=name, op=op, input=inputs, attr=attributes)


def with_inputs(node: Any, inputs: Iterable[str]) -> Any:
    return make_node(node.name, node.op, inputs, **node.attr)


def constant_node(name: str, value: Any) -> Any:
    tensor = tf.make_tensor_proto(value)
    return make_node(name, "Const", dtype={"type": tensor.dtype}, value={"tensor": tensor})


def with_shape(tensor: Any, shape: Any) -> Any:
    """A copy of exactly this static shape, though more may now be known of it."""
    result = tf.identity(tensor)
    result.set_shape(shape)
    return result if result.shape == shape else tf.raw_ops.PlaceholderWithDefault(input=result, shape=shape)


def needed_nodes(nodes: Mapping[str, Any], roots: Iterable[str]) -> list[Any]:
    """Those that `roots` need, each after its inputs but for the edge that closes a TF 1 loop."""
    order, seen = [], set()
    stack = [(producer_of(root), False) for root in roots][::-1]
    loop_ends: list[tuple[str, bool]] = []
    while stack or loop_ends:
        name, is_ready = (stack or loop_ends).pop()
        if is_ready:
            order.append(nodes[name])
        elif name not in seen:
            seen.add(name)
            stack.append((name, True))
            for source in map(producer_of, reversed(nodes[name].input)):
                if source not in seen:
                    (loop_ends if nodes[source].op.endswith("NextIteration") else stack).append((source, False))
    return order


class FlatSignature:
    """`inputs` names the placeholder of each key, and `captures` the variable, table or constant behind each other.

    `outputs` are edges, and `effects` are control edges to what must run whether or not they need it.
    """

    def __init__(self, signature: Any) -> None:
        graph = signature.graph
        # Inlining needs the shapes, which inference alone may not find again. A function that is still called must
        # stay exactly as TensorFlow knows it.
        self._source = graph.as_graph_def(add_shapes=True)
        self._shaped = {function.signature.name: function for function in self._source.library.function}
        self._functions = {function.signature.name: function for function in graph.as_graph_def().library.function}
        self.output_keys = signature.structured_outputs
        self._output_shapes = [tensor.shape for tensor in graph.outputs]
        fed = dict(zip(signature._arg_keywords, graph.inputs, strict=False))
        self.specs = {key: tf.TensorSpec(tensor.shape, tensor.dtype, key) for key, tensor in fed.items()}
        self.inputs = {key: tensor.op.name for key, tensor in fed.items()}
        captured = [tensor.op.name for tensor in graph.inputs[len(fed) :]]
        self.captures = dict(zip(captured, signature.captured_inputs, strict=True))
        self.effects = [f"^{op.name}" for op in graph.control_outputs]

        self.nodes = {node.name: with_inputs(node, node.input) for node in self._source.node}
        self._aliases: dict[str, str] = {}
        calls = [node for node in self.nodes.values() if self._callee(node)]
        while calls:
            calls += filter(self._callee, self._inline(calls.pop()))
        for node in self.nodes.values():
            node.input[:] = [*map(self._resolved, data_inputs(node)), *control_inputs(node)]
            for hint in ("_class", "_user_specified_name"):  # They name what may be gone.
                node.attr.pop(hint, None)
        self.outputs = [self._resolved(tensor.name) for tensor in graph.outputs]

    def _callee(self, node: Any) -> Any:
        return self._shaped.get(node.attr["f"].func.name if node.op in CALLS else node.op)

    def _resolved(self, edge: str) -> str:
        while edge in self._aliases:
            edge = self._aliases[edge]
        return edge

    def free_name(self, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        return next(each for each in candidates if each not in self.nodes)

    def _inline(self, call: Any) -> list[Any]:
        """The body's nodes keep their names where those are free. The call becomes a wait for its effects."""
        function = self._callee(call)
        body, flat_edges = function_def_to_graph_def(function)
        arguments = dict(zip([each.name for each in function.signature.input_arg], data_inputs(call), strict=True))
        inner = [node for node in body.node if node.name not in arguments]
        names: dict[str, str] = {}
        for node in inner:
            names[node.name] = self.free_name(node.name)
            self.nodes[names[node.name]] = node

        def outside(edge: str) -> str:
            name = producer_of(edge)
            if name in arguments:
                return f"^{producer_of(arguments[name])}" if edge.startswith("^") else arguments[name]
            return edge.replace(name, names[name], 1)

        for node in inner:
            node.input[:] = [*map(outside, data_inputs(node) + control_inputs(node)), *control_inputs(call)]
            node.name, node.device = names[node.name], ""
        for index, result in enumerate(function.signature.output_arg):
            self._aliases[f"{call.name}:{index}"] = outside(flat_edges[function.ret[result.name]])
        effects = [f"^{names[name]}" for name in function.control_ret.values()]
        self.nodes[call.name] = make_node(call.name, "NoOp", effects + control_inputs(call))
        self.effects.append(f"^{call.name}")
        return inner

    def embed_reference_variables(self) -> bool:
        """TF 1's older kind of variable cannot be saved again, so each becomes a constant. Says if there were any."""
        nodes = needed_nodes(self.nodes, self.outputs + self.effects)
        edges = [f"{node.name}:0" for node in nodes if node.op in ("Variable", "VariableV2")]
        for node in nodes:
            if node.op.startswith(("Assign", "Scatter", "Ref")) and set(edges) & set(data_inputs(node)[:1]):
                raise InvalidError(
                    f"Node {node.name!r} ({node.op}) changes a TF 1 reference variable, which TensorFlow 2 cannot save."
                )
        for edge, value in zip(edges, self.fetcher(edges, {})() if edges else (), strict=True):
            self.nodes[producer_of(edge)] = constant_node(producer_of(edge), value.numpy())
        return bool(edges)

    def changed_variables(self) -> set[int]:
        """The identities of the captured handles that are used for anything but reading."""
        return {
            id(self.captures[name])
            for node in self.nodes.values()
            for name in map(producer_of, data_inputs(node))
            if name in self.captures and self.captures[name].dtype == tf.resource and node.op not in VARIABLE_READS
        }

    def freeze(self, changed: Collection[int]) -> dict[str, Any]:
        """Returns the value of each node that gives a captured constant, or reads a variable that nothing changes."""
        values = {name: tensor for name, tensor in self.captures.items() if tensor.dtype != tf.resource}
        for node in [node for node in self.nodes.values() if node.op in VARIABLE_READS]:
            handle = self.captures.get(producer_of(node.input[0]))
            if handle is not None and id(handle) not in changed:
                read = self._split_gather(node) if node.op == "ResourceGather" else node
                values[read.name] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=read.attr["dtype"].type)
        # TensorFlow orders every read of a variable. Without those edges, the reads can move into engines.
        idle = set(values)
        for node in needed_nodes(self.nodes, self.outputs + self.effects):
            waits = [edge for edge in control_inputs(node) if producer_of(edge) not in idle]
            node.input[:] = data_inputs(node) + list(dict.fromkeys(waits))
            if not node.input and node.op in ("NoOp", "Const", "Placeholder"):
                idle.add(node.name)
        self.effects = [edge for edge in self.effects if producer_of(edge) not in idle]
        return values

    def _split_gather(self, gather: Any) -> Any:
        """Makes it a read of the whole variable, which it returns, and a plain gather."""
        attributes, (handle, indices) = gather.attr, data_inputs(gather)
        read = make_node(self.free_name(f"{gather.name}/read"), "ReadVariableOp", [handle], dtype=attributes["dtype"])
        axis = constant_node(self.free_name(f"{gather.name}/axis"), attributes["batch_dims"].i)
        plain = make_node(
            gather.name,
            "GatherV2",
            [read.name, indices, axis.name, *control_inputs(gather)],
            Tparams=attributes["dtype"],
            Tindices=attributes["Tindices"],
            Taxis=axis.attr["dtype"],
            batch_dims={"i": attributes["batch_dims"].i},
        )
        self.nodes |= {node.name: node for node in (read, axis, plain)}
        self.effects = [edge for edge in self.effects if edge != f"^{gather.name}"]
        for node in self.nodes.values():
            node.input[:] = [edge for edge in node.input if edge != f"^{gather.name}"]
        return read

    def substitute(self, nodes: Iterable[Any], edges: Mapping[str, str]) -> None:
        """Adds nodes, and has whatever read each key of `edges` read its value."""
        self.nodes |= {node.name: node for node in nodes}
        for node in self.nodes.values():
            node.input[:] = [edges.get(edge, edge) for edge in node.input]
        self.outputs = [edges.get(edge, edge) for edge in self.outputs]

    def graph_def(self, nodes: Sequence[Any]) -> Any:
        """These nodes, with the functions that they use."""
        graph = tf.compat.v1.GraphDef(node=nodes, versions=self._source.versions)
        used: dict[str, Any] = {}
        pending = list(nodes)
        while pending:
            node = pending.pop()
            named = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
            for name in {node.op, *named} & self._functions.keys() - used.keys():
                used[name] = self._functions[name]
                pending += used[name].node_def
        graph.library.function.extend(used.values())
        return graph

    def replay(self, arguments: Mapping[str, Any], roots: Sequence[str]) -> dict[str, Any]:
        """Adds what `roots` need to the function that is being traced, and returns those operations by name."""
        nodes = needed_nodes(self.nodes, roots)
        names = [node.name for node in nodes]
        graph = tf.compat.v1.get_default_graph()
        fed = {name: arguments[key] for key, name in self.inputs.items() if name in names}
        fed |= {name: graph.capture(self.captures[name]) for name in names if name in self.captures}
        operations = tf.graph_util.import_graph_def(self.graph_def(nodes), fed, return_elements=names, name="model")
        return dict(zip(names, operations, strict=True)) | {name: tf.identity(fed[name]).op for name in fed}

    def fetcher(self, edges: Sequence[str], specs: Mapping[str, Any]) -> Any:
        """A function of the inputs that `specs` has, in that order, which gives these tensors."""
        return traced(lambda fed: list(map(tf.identity, tensors_at(self.replay(fed, edges), edges))), specs)

    def operations(self, specs: Mapping[str, Any]) -> dict[str, Any]:
        """Every needed node as TensorFlow's operation, whose types and shapes are those for inputs of `specs`."""
        found: dict[str, Any] = {}
        # The operations last as long as their function does.
        self._inferred = traced(lambda fed: found.update(self.replay(fed, self.outputs + self.effects)), specs)
        return found

    def as_signature(self) -> Any:
        def body(fed: Mapping[str, Any]) -> Any:
            operations = self.replay(fed, self.outputs + self.effects)
            with tf.control_dependencies([operations[producer_of(edge)] for edge in self.effects]):
                return list(map(with_shape, tensors_at(operations, self.outputs), self._output_shapes))

        run = traced(body, self.specs)

        def signature(*tensors: Any) -> Any:
            return tf.nest.pack_sequence_as(self.output_keys, run(*tensors), expand_composites=True)

        return tf.function(signature, autograph=False).get_concrete_function(*self.specs.values())


def traced(body: Callable[[dict[str, Any]], Any], specs: Mapping[str, Any]) -> Any:
    """Unlike tf.function, this adds no control edges of its own, which would break TF 1's loops."""
    return tf.compat.v1.wrap_function(lambda *tensors: body(dict(zip(specs, tensors, strict=True))), [*specs.values()])


def tensors_at(operations: Mapping[str, Any], edges: Iterable[str]) -> list[Any]:
    return [operations[producer_of(edge)].outputs[int(edge.partition(":")[2])] for edge in edges]
