"""PyTorch modules reach the compiler through PyTorch's own ONNX exporter."""

import inspect
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sympy
import torch

from ._config import Config
from ._errors import Error, InvalidError
from ._input import Input
from ._reporting import logger
from ._tied_weights import note_tied_weights
from ._torch_trials import Arguments, has_hidden_state, in_eval_mode, sizes_with_own_path

KEEPS_NO_STATE = (
    "An engine keeps no such state: take the state as an argument and return the new one, or use torch.compile."
)


def first_cause(error: BaseException) -> str:
    """The exporter wraps each failure in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


def missing_package(error: ImportError) -> Error:
    return Error(f"PyTorch's exporter needs {error.name}: pip install 'tensorkiln[torch]'")


def export(
    module: Any, arguments: Arguments, dynamic_shapes: Any, ignored_files: tuple[str, ...] = (), **options: Any
) -> tuple[Any, list[Any]]:
    """The exporter's program, and the conditions on sizes that code outside `ignored_files` asked about.

    Its weights keep their names in `state_dict()`, which a refit needs.
    """
    positional, named = ((), arguments) if isinstance(arguments, dict) else (arguments, None)
    try:
        from ._torch_conditions import recorded_conditions

        with in_eval_mode(module), warnings.catch_warnings(), recorded_conditions(ignored_files) as conditions:
            warnings.simplefilter("ignore", FutureWarning)
            program = torch.onnx.export(
                module,
                positional,
                kwargs=named,
                dynamo=True,
                dynamic_shapes=dynamic_shapes,
                optimize=False,
                verbose=False,
                **options,
            )
    except ImportError as error:
        raise missing_package(error) from error
    except Exception as error:
        raise InvalidError(f"PyTorch cannot export the module to ONNX: {first_cause(error)}") from error
    signature = program.exported_program.graph_signature
    if updated := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        raise InvalidError(f"The module updates {updated[0]!r} as it runs. {KEEPS_NO_STATE}")
    return program, conditions


def add_guards(program: Any, conditions: list[Any]) -> list[str]:
    """Returns the conditions that became guards, in the user's terms."""
    from ._torch_conditions import ConditionWriter

    writer = ConditionWriter(program)
    return [text for condition in dict.fromkeys(conditions) if (text := writer.require(condition))]


@contextmanager
def saved(program: Any) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        path = Path(folder) / "model.onnx"
        program.save(path, external_data=True)
        yield str(path)


def export_exactly(module: Any, arguments: Arguments, dynamic_shapes: Any) -> tuple[Any, list[Any]]:
    """As `export`, with the ops that the exporter gets wrong put right."""
    try:
        from ._torch_translations import translations
    except ImportError as error:
        raise missing_package(error) from error
    return export(module, arguments, dynamic_shapes, custom_translation_table=translations())


def open_axes(example: Any, given: Input | None) -> list[int]:
    """The batch, unless `given` says which sizes vary."""
    if given is not None and given.shape is not None:
        return [axis for axis, size in enumerate(given.shape) if size != example.shape[axis]]
    if given is None or not (shapes := [shape for shape in (given.min, given.opt, given.max) if shape]):
        return [0] if example.dim() else []
    return [axis for axis, size in enumerate(example.shape) if any(shape[axis] != size for shape in shapes)]


@contextmanager
def exported_module(module: Any, example_inputs: Any, config: Config) -> Iterator[str]:
    if example_inputs is None:
        raise InvalidError("A PyTorch module needs example_inputs: a tensor, a tuple, or a mapping by argument name.")
    if isinstance(example_inputs, Mapping):
        names, examples = list(example_inputs), list(example_inputs.values())
    else:
        examples = list(example_inputs) if isinstance(example_inputs, list | tuple) else [example_inputs]
        names = list(inspect.signature(module.forward).parameters)
    examples = [torch.as_tensor(example) if hasattr(example, "__array__") else example for example in examples]

    inputs = [config.inputs] if isinstance(config.inputs, Input) else config.inputs or []
    by_name_or_position = {given.name or index: given for index, given in enumerate(inputs)}
    dynamic = torch.export.ShapesCollection()
    for index, example in enumerate(examples):
        if not isinstance(example, torch.Tensor):
            continue
        given = by_name_or_position.get(names[index] if index < len(names) else index, by_name_or_position.get(index))
        if given and any(s and len(s) != example.dim() for s in (given.shape, given.min, given.opt, given.max)):
            raise InvalidError(f"{given} does not have the rank of its example, {tuple(example.shape)}.")
        # A tensor that is given twice would be traced as one input.
        examples[index] = example = example.detach().clone()
        dynamic[example] = dict.fromkeys(open_axes(example, given), torch.export.Dim.AUTO)
    arguments = dict(zip(names, examples, strict=True)) if isinstance(example_inputs, Mapping) else tuple(examples)
    if has_hidden_state(module, arguments):
        raise InvalidError(f"The module's answer depends on earlier calls. {KEEPS_NO_STATE}")
    try:
        from ._torch_conditions import ConditionWriter, recorded_assertions
    except ImportError as error:
        raise missing_package(error) from error
    with recorded_assertions() as assertions:
        program, conditions = export_exactly(module, arguments, dynamic)
    for name, message in assertions:
        ConditionWriter(program).keep_assertion(name, message)
    for symbol, size in sizes_with_own_path(module, arguments, program.exported_program):
        if all(condition.subs(symbol, size) != sympy.false for condition in conditions):
            conditions.append(sympy.Ne(symbol, size, evaluate=False))
    if required := add_guards(program, conditions):
        logger.warning("The module's code depends on sizes, so the engine needs %s.", " and ".join(required))
    note_tied_weights(program, module)
    with saved(program) as path:
        yield path
