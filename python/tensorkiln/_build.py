import copyreg
import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

from . import _native
from ._config import Config
from ._engine import Engine
from ._errors import InvalidError
from ._fallback import offer_frameworks
from ._paths import native_path
from ._reporting import ProgressCallback, Reporter


def path_or_bytes(source: Any, role: str) -> str | bytes:
    if isinstance(source, str | os.PathLike):
        return native_path(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if hasattr(source, "SerializeToString"):
        return bytes(source.SerializeToString())
    raise InvalidError(f"{role} must be a path, bytes or a protobuf message, not a {type(source).__name__}.")


def open_engine(
    opener: Callable[[str | bytes, _native.Config], _native.Engine],
    source: str | bytes,
    config: Config,
    progress: ProgressCallback | None,
) -> Engine:
    native = config._to_native()
    offer_frameworks(native)
    with closing(Reporter(progress)) as reporter:
        native.set_callbacks(reporter.log, reporter.progress)
        return Engine(opener(source, native))


def is_language_model(model: Any) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel) and model.can_generate()


def build(
    model: Any,
    config: Config | None = None,
    *,
    example_inputs: Any = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Engine:
    """Compiles a model: a file, a folder, a checkpoint prefix, a model's bytes or a protobuf message.

    A PyTorch module is exported with `example_inputs`: a tensor, a tuple of them, or a mapping by argument name.
    A language model from transformers needs none, and gives an engine that can `generate`.
    Keyword settings override `config`. `progress(step, fraction)` is told of each step; raising from it cancels.
    """
    if not isinstance(config, Config | None):
        raise InvalidError(f"config must be a tensorkiln.Config, not a {type(config).__name__}.")
    config = (config or Config()).replace(**settings)
    if example_inputs is None and is_language_model(model):
        from ._transformers import exported_language_model, with_known_ranges

        with exported_language_model(model) as path:
            return open_engine(_native.build, path, with_known_ranges(config, model), progress)
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from ._torch_export import exported_module

        with exported_module(model, example_inputs, config) as path:
            return open_engine(_native.build, path, config, progress)
    if example_inputs is not None:
        raise InvalidError("example_inputs is for a PyTorch module; for a model file, use inputs=[Input(samples=...)].")
    return open_engine(_native.build, path_or_bytes(model, "A model"), config, progress)


def load(
    path: str | os.PathLike[str] | bytes,
    *,
    device: str | None = None,
    replan: bool = True,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Engine:
    """Opens a saved engine from a file or its bytes. Also takes the run-time settings, such as `threads`.

    By default an engine loads on the kind of device that it was built for, or fails. Naming a device moves it.
    """
    config = Config(device=device, replan=replan, **settings)
    return open_engine(_native.load, path_or_bytes(path, "An engine"), config, progress)


copyreg.pickle(Engine, lambda engine: (load, (engine.serialize(),)))
