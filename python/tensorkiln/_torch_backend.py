"""`torch.compile(model, backend="tensorkiln")`.

AOTAutograd first removes mutation and aliasing, so any run of the remaining ATen nodes can go to an engine.
"""

import itertools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.passes.split_module import split_module
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ._config import Config
from ._errors import InvalidError
from ._reporting import logger
from ._torch_indices import has_unchecked_indices
from ._torch_segment import Segment
from ._torch_trials import answers_differ, gpus_of

# An engine that is further from PyTorch than this, in relative L2, may hold an op that was exported wrongly.
FP32_ERROR, NARROW_ERROR = 1e-3, 0.1


def named_arguments(node: Any) -> dict[str, Any]:
    names = [argument.name for argument in node.target._schema.arguments]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def is_random(node: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    has_dropout = any(argument.name == "dropout_p" for argument in node.target._schema.arguments)
    return not has_dropout or bool(named_arguments(node).get("dropout_p"))


def updates_statistics(node: Any) -> bool:
    """The exporter writes such a BatchNorm as in `eval()` mode."""
    given = named_arguments(node)
    return given.get("running_mean") is not None and (
        given.get("training", True) and "no_training" not in str(node.target)
    )


def suits_engine(node: Any, refused: set[Any]) -> bool:
    """Whether a node is pure, with sizes that follow from its inputs' sizes, and stays on one device."""
    if node.target is operator.getitem:
        return suits_engine(node.args[0], refused)
    if node.op != "call_function" or node.target in refused or node.meta.get("val") is None:
        return False
    values = tree_leaves([other.meta.get("val") for other in (node, *node.all_input_nodes)])
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if any(free_unbacked_symbols(value) for value in values if isinstance(value, torch.Tensor | torch.SymInt)):
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return not tensors
    if node.target.namespace not in ("aten", "prims") or node.target._schema.is_mutable or is_random(node):
        return False
    if not node.target._schema.returns or "assert" in str(node.target):
        return False
    if updates_statistics(node) or has_unchecked_indices(node):
        return False
    # `as_strided` reads its input's memory, which an engine lays out in its own way.
    return "as_strided" not in str(node.target) and not any(
        tensor.is_complex() or tensor.is_neg() for tensor in tensors
    )


class CompiledGraph:
    """Splits a graph into engines and the nodes between them, at its first call."""

    def __init__(self, module: Any, weights: set[int], config: Config, frozen_weights: bool) -> None:
        self._module, self._config, self._frozen = module, config, frozen_weights
        placeholders = module.graph.find_nodes(op="placeholder")
        self._weights = {node.name for index, node in enumerate(placeholders) if index in weights}
        self._run: Callable[..., Any] | None = None
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            if self._run is None:
                # The trial runs must not use up random numbers, nor be seen by the mode that watches a first call.
                with torch.random.fork_rng(devices=gpus_of(arguments)), _disable_current_modes():
                    self._run = self._compile(arguments)
        return self._run(*arguments)

    def _compile(self, arguments: Sequence[Any]) -> Any:
        split, failed, strays = self._split(arguments, set())
        if (failed or strays) and (refused := self._refused_ops(arguments)):
            split, failed, _ = self._split(arguments, refused)
        for reason in failed:
            logger.warning("PyTorch runs a subgraph: %s", reason)
        self._report(split)
        return split

    def _segment(self, module: Any) -> Segment:
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        return Segment(module, [i for i, name in enumerate(names) if name in self._weights], self._config, self._frozen)

    def _split(self, arguments: Sequence[Any], refused: set[Any]) -> tuple[Any, list[str], bool]:
        """The graph with an engine for each run of suitable nodes, why any of those runs could not have one, and
        whether an engine's answer strays from PyTorch's."""
        calls = [node for node in self._module.graph.nodes if node.op.startswith("call")]
        runs = [(suits, list(run)) for suits, run in itertools.groupby(calls, lambda n: suits_engine(n, refused))]
        numbers = {node: number for number, (_, run) in enumerate(runs) for node in run}
        split = split_module(self._module, self._module, lambda node: numbers.get(node, 0), keep_original_order=True)
        least = min(self._config.min_segment_size, len(calls))
        wanted = {f"submod_{number}" for number, (suits, run) in enumerate(runs) if suits and len(run) >= least}
        make_segment, failed, strays = self._segment, [], []
        is_narrow = self._config.precision not in (None, "fp32") or bool(gpus_of(arguments))

        class Builder(torch.fx.Interpreter):
            def call_module(self, name: str, values: Sequence[Any], _: Any) -> Any:
                eager = getattr(split, name)
                if name not in wanted:
                    return eager(*values)
                try:
                    segment = make_segment(eager)
                    segment.prepare(values)
                except InvalidError as error:
                    failed.append(str(error))
                    return eager(*values)
                setattr(split, name, segment)
                # The engine goes first: an index out of range would end PyTorch's CUDA context.
                actual = segment(*values)
                strays.append(answers_differ(actual, eager(*values), NARROW_ERROR if is_narrow else FP32_ERROR))
                return actual

        Builder(split).run(*arguments)
        return split, failed, any(strays)

    def _refused_ops(self, arguments: Sequence[Any]) -> set[Any]:
        """Finds what spoilt a build, by building and running one node of each form alone."""
        tried, refused, config = set(), set(), Config(device="reference")

        class Prober(torch.fx.Interpreter):
            def run_node(self, node: Any) -> Any:
                is_op = isinstance(node.target, torch._ops.OpOverload)
                values = [self.env[other] for other in node.all_input_nodes]
                if (
                    is_op
                    and form_of(node) not in tried
                    and suits_engine(node, set())
                    and any(map(torch.is_tensor, values))
                ):
                    tried.add(form_of(node))
                    try:
                        alone = Segment(module_of(node), [], config, frozen_weights=True)
                        limit = NARROW_ERROR if gpus_of(values) else FP32_ERROR
                        if answers_differ(alone(*values), alone.module(*values), limit):
                            raise InvalidError("its export gives another answer")
                    except InvalidError as error:
                        logger.info("No engine can run %s: %s", node.target, error)
                        refused.add(node.target)
                return super().run_node(node)

        Prober(self._module).run(*arguments)
        return refused

    @staticmethod
    def _report(split: Any) -> None:
        parts = [part for part in split.children() if not isinstance(part, Segment)]
        targets = {node.target for part in parts for node in part.graph.nodes}
        if names := sorted(str(target) for target in targets if isinstance(target, torch._ops.OperatorBase)):
            logger.warning("Left to PyTorch: %s.", ", ".join(names))


def form_of(node: Any) -> tuple[Any, ...]:
    """A node's op and modes, without its operands, axes and sizes."""
    given = named_arguments(node).items()
    return node.target, *((name, value if isinstance(value, bool | str | None) else ...) for name, value in given)


def module_of(node: Any) -> Any:
    """A module of one node, which returns those of its results that are used."""
    graph, copies = torch.fx.Graph(), {}
    for source in node.all_input_nodes:
        copies[source] = graph.placeholder(source.name)
        copies[source].meta = source.meta
    parts = [user for user in node.users if user.target is operator.getitem]
    for source in (node, *parts):
        copies[source] = graph.node_copy(source, copies.__getitem__)
    graph.output([copies[source] for source in parts or [node]])
    return torch.fx.GraphModule({}, graph)


def keep_class_checks(module: Any) -> None:
    """Tracing turns `one_hot` into a comparison, and loses its check of the classes."""
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.one_hot):
        with module.graph.inserting_before(node):
            module.graph.call_function(check_classes, node.args, node.kwargs)
    module.recompile()


def check_classes(tensor: Any, num_classes: int = -1) -> None:
    is_valid = (tensor >= 0) & (tensor < num_classes) if num_classes > 0 else tensor >= 0
    torch._assert_async(is_valid.all(), "Class values must be from 0 to num_classes - 1.")


def compile_graph(graph: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None) -> Any:
    """`options` are the settings of a build, and `frozen_weights`: a promise that no weight will change."""
    settings = dict(options or {})
    frozen_weights = bool(settings.pop("frozen_weights", False))
    config = Config(**settings)

    def for_inference(module: Any, _: Sequence[Any]) -> Any:
        facts = torch._guards.TracingContext.get().fw_metadata
        weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        return make_boxed_func(CompiledGraph(module, weights, config, frozen_weights))

    def for_training(module: Any, _: Sequence[Any]) -> Any:
        logger.warning("PyTorch runs a graph that records gradients. For inference, call it under torch.no_grad().")
        return make_boxed_func(module)

    backend = aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=for_training,
        bw_compiler=lambda module, _: make_boxed_func(module),
    )
    keep_class_checks(graph)
    return backend(graph, example_inputs)
