"""PyTorch modules reach the compiler through PyTorch's own ONNX exporter."""

import inspect
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ._config import Config
from ._errors import Error, InvalidError
from ._input import Input


def first_cause(error: BaseException) -> str:
    """The exporter wraps each failure in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def exported(module: Any, arguments: dict[str, Any] | tuple[Any, ...], dynamic_shapes: Any) -> Iterator[str]:
    """The path of a temporary ONNX file. Its weights keep their names in `state_dict()`, which a refit needs."""
    positional, named = ((), arguments) if isinstance(arguments, dict) else (arguments, None)
    modes = [(part, part.training) for part in module.modules()]
    try:
        for part, _ in modes:
            part.training = False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            program = torch.onnx.export(
                module,
                positional,
                kwargs=named,
                dynamo=True,
                dynamic_shapes=dynamic_shapes,
                optimize=False,
                verbose=False,
            )
    except ImportError as error:
        raise Error(f"PyTorch's exporter needs {error.name}: pip install 'tensorkiln[torch]'") from error
    except Exception as error:
        raise InvalidError(f"PyTorch cannot export the module to ONNX: {first_cause(error)}") from error
    finally:
        for part, training in modes:
            part.training = training
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        path = Path(folder) / "model.onnx"
        program.save(path, external_data=True)
        yield str(path)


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
    with exported(module, arguments, dynamic) as path:
        yield path
