"""Runs a module in PyTorch, to find what its export does not show."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ._reporting import logger

Arguments = dict[str, Any] | tuple[Any, ...]
MANY_CALLS = 1_000_003


@contextmanager
def in_eval_mode(module: Any) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    try:
        for part, _ in modes:
            part.training = False
        yield
    finally:
        for part, training in modes:
            part.training = training


def gpus_of(values: Sequence[Any]) -> set[int]:
    return {value.get_device() for value in values if isinstance(value, torch.Tensor) and value.is_cuda}


def answers_differ(actual: Any, expected: Any, limit: float) -> bool:
    """By more than a relative L2 error of `limit`, and the rounding of their type. Axes of size 1 do not count."""

    def differs(a: Any, b: Any) -> bool:
        if a.squeeze().shape != b.squeeze().shape:
            return bool(a.numel() or b.numel())
        a, b = a.flatten().cpu(), b.flatten().cpu()
        if not a.is_floating_point():
            return not torch.equal(a, b)
        allowed = max(limit, 16 * torch.finfo(a.dtype).eps)
        a, b = a.double(), b.double()
        if not torch.equal(a.isfinite(), b.isfinite()):
            return True
        return bool((a - b).nan_to_num(0, 0, 0).norm() > allowed * b.nan_to_num(0, 0, 0).norm())

    ours, theirs = ([x for x in tree_leaves(answer) if torch.is_tensor(x)] for answer in (actual, expected))
    return any(map(differs, ours, theirs))


def twin_of(module: Any) -> Any:
    return copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})


def varied(arguments: Arguments, factor: float = 1) -> Any:
    """An example of zeros could hide a difference."""

    def vary(x: Any) -> Any:
        if x.is_floating_point():
            return (x + 0.5) * factor
        return x.clone() if factor == 1 else x.flatten().roll(1).view(x.shape)

    return tree_map_only(torch.Tensor, vary, arguments)


def answer_of(function: Any, arguments: Arguments) -> Any:
    given = tree_map_only(torch.Tensor, torch.clone, arguments)
    with torch.random.fork_rng(devices=gpus_of(tree_leaves(given))), torch.no_grad(), in_eval_mode(function):
        results = function(**given) if isinstance(given, dict) else function(*given)
    return tree_map_only(torch.Tensor, torch.clone, results)


def later_answers(twin: Any, arguments: Arguments) -> Iterator[Any]:
    """To one question: at once, after other questions, and as if after very many calls."""
    question = varied(arguments)
    numbers = [(part, name, n) for part in twin.modules() for name, n in vars(part).items() if type(n) in (int, float)]
    yield answer_of(twin, question)
    steps = [(part, name, step) for part, name, before in numbers if (step := getattr(part, name) - before)]
    for factor in (8, -1 / 8):
        with suppress(Exception):  # A module need not take every value.
            answer_of(twin, varied(arguments, factor))
        yield answer_of(twin, question)
    for part, name, step in steps:
        setattr(part, name, getattr(part, name) + MANY_CALLS * step)
    if steps:
        yield answer_of(twin, question)


def has_hidden_state(module: Any, arguments: Arguments) -> bool:
    """Whether earlier calls change its answer. An export does not show state in plain attributes."""
    try:
        twin = twin_of(module)
        first = answer_of(twin, varied(arguments))
        return any(answers_differ(answer, first, 0) for answer in later_answers(twin, arguments))
    except Exception as error:
        logger.info("The module could not be checked for hidden state: %s", error)
        return False


def sizes_with_own_path(module: Any, arguments: Arguments, exported: Any) -> Iterator[tuple[Any, int]]:
    """Each symbol and size, 0 or 1, at which the module and its export disagree. Tracing takes a size to be neither."""
    leaves, structure = tree_flatten(varied(arguments))
    specs, placeholders = exported.graph_signature.input_specs, exported.graph.find_nodes(op="placeholder")
    stored = {**exported.state_dict, **exported.constants}
    traced = [node.meta.get("val") for node, spec in zip(placeholders, specs, strict=True) if spec.target is None]
    if len(traced) != len(leaves):
        return
    open_axes = [
        (index, axis, size.node._expr)
        for index, value in enumerate(traced)
        for axis, size in enumerate(value.shape if torch.is_tensor(value) else ())
        if isinstance(size, torch.SymInt) and size.node._expr.is_Symbol
    ]

    def disagree(values: list[Any]) -> bool:
        given = iter(values)
        operands = tuple(next(given) if spec.target is None else stored[spec.target] for spec in specs)
        try:
            expected = answer_of(twin_of(module), tree_unflatten(values, structure))
            return answers_differ(answer_of(exported.graph_module, operands), expected, 1e-2)
        except Exception as error:
            logger.debug("The module could not be compared with its export: %s", error)
            return False

    for symbol in dict.fromkeys(symbol for _, _, symbol in open_axes):
        for size in (0, 1):
            values = list(leaves)
            for index, axis, _ in (place for place in open_axes if place[2] == symbol):
                values[index] = values[index].narrow(axis, 0, size)
            # Random ops make them disagree at any size.
            if disagree(values) and not disagree(leaves):
                yield symbol, size
