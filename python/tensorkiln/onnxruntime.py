"""Tensorkiln as an execution provider of ONNX Runtime 1.23 and later. docs/from-onnxruntime.md describes it."""

import glob
import json
import logging
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as _TheirSession

from ._config import Config
from ._errors import Error, InvalidError
from ._paths import plugin_path

__all__ = ["PROVIDER", "InferenceSession", "library_path", "patch", "register"]

logger = logging.getLogger("tensorkiln")
PROVIDER = "TensorkilnExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_LIMITING_SETTINGS = {"dims", "inputs", "max_batch_size"}
_registering = threading.Lock()


def library_path() -> str:
    """The plugin library, for `register_execution_provider_library` in any of ONNX Runtime's languages."""
    path = plugin_path("onnxruntime")
    if not path.exists():
        raise Error(
            "This build of Tensorkiln has no execution provider, because it found no ONNX Runtime headers. Build it "
            "again where they can be fetched, or name their folder with -DKILN_ONNXRUNTIME_INCLUDE."
        )
    return str(path)


def _devices() -> list[Any]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]


def register() -> None:
    """Makes "TensorkilnExecutionProvider" known to ONNX Runtime. Calling it again does nothing."""
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 23):
        raise Error(f"The execution provider needs ONNX Runtime 1.23 or later, not {onnxruntime.__version__}.")
    with _registering:
        if not _devices():
            onnxruntime.register_execution_provider_library(PROVIDER, library_path())


def _as_options(settings: Mapping[str, Any]) -> dict[str, str]:
    """Provider options are text, so values that are not travel as JSON."""
    config = Config(**settings)
    if unsendable := config._objects.keys() - {"inputs"}:
        raise InvalidError(f"{min(unsendable)} must be a path or other text here, as every provider option is.")
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in config.to_dict().items()}


def _options_by_provider(providers: Sequence[Any], options: Sequence[Any] | None) -> dict[str, Mapping[str, Any]]:
    """ONNX Runtime takes names, pairs of a name and its options, or names and a list of options beside them."""
    if options:
        return dict(zip(providers, options, strict=True))
    return dict((each, {}) if isinstance(each, str) else each for each in providers)


def _device_for(name: str) -> Any:
    """Of the provider's devices, the one whose tensors are where an engine for `name` computes."""
    devices = {device.ep_metadata["tensors"]: device for device in _devices()}
    return devices.get("cuda:0" if name in ("auto", "cuda") else name, devices["cpu"])


def _keeps_tensors_on_host(providers: Mapping[str, Mapping[str, Any]]) -> bool:
    """A caller who names the CPU alone binds no GPU tensors, and an engine moves arrays sooner than a session does."""
    place = providers.get(PROVIDER, {}).get("tensors", "cpu" if set(providers) == {"CPUExecutionProvider"} else "cuda")
    if place not in ("cpu", "cuda"):
        raise InvalidError(f"tensors must be 'cpu' or 'cuda', not {place!r}.")
    return bool(place == "cpu")


def _stop_spinning(options: Any) -> None:
    """Between their nodes, ONNX Runtime's idle threads would take the cores from ours. A caller's own choice stands."""
    try:
        options.get_session_config_entry("session.intra_op.allow_spinning")
    except RuntimeError:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")


def _settings_implied(providers: Mapping[str, Mapping[str, Any]], options: Any) -> dict[str, Any]:
    """What a caller who does not know Tensorkiln has asked of ONNX Runtime, and would expect of us."""
    settings: dict[str, Any] = {}
    if options.intra_op_num_threads > 0:
        settings["threads"] = options.intra_op_num_threads
    # Without a GPU, ONNX Runtime drops its providers for one, whatever their options.
    has_gpu = any(device.ep_metadata["tensors"] != "cpu" for device in _devices())
    if has_gpu and str(providers.get(_TENSORRT, {}).get("trt_fp16_enable")).lower() in ("1", "true"):
        settings["precision"] = "fp16"
    for name in ("CUDAExecutionProvider", _TENSORRT) * has_gpu + (PROVIDER,):
        if (device_id := int(providers.get(name, {}).get("device_id") or 0)) > 0:
            settings["device"] = f"cuda:{device_id}"
    return settings


@contextmanager
def _saving_no_model(options: Any) -> Iterator[None]:
    path, options.optimized_model_filepath = options.optimized_model_filepath, ""
    try:
        yield
    finally:
        options.optimized_model_filepath = path


def _file_versions(model: Path | None) -> dict[Path, tuple[int, int, int]]:
    """Of a model, and of the files that are named after it, as its external data usually is."""
    files = model.parent.glob(glob.escape(model.name) + "*") if model else ()
    return {path: ((stat := path.stat()).st_ino, stat.st_size, stat.st_mtime_ns) for path in files if path.is_file()}


class InferenceSession(_TheirSession):
    """ONNX Runtime's session, with Tensorkiln first and then those of `providers` that this machine has.

    Settings are the options of "TensorkilnExecutionProvider", as for any provider.
    """

    _default_settings: Mapping[str, Any] = {}
    _sess_options: Any
    _their_providers: Sequence[Any] | None = None  # Those of a session without ours, if one may stand in.
    _stand_in: Any = None

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """What an engine refuses, ONNX Runtime may yet run. Its own `enable_fallback` turns that off."""
        try:
            return super().run(output_names, input_feed, run_options)
        except Exception as refusal:
            if not self._enable_fallback or self._their_providers is None or PROVIDER not in str(refusal):
                raise
            if not self._stand_in and not self._versions.items() <= _file_versions(self._file).items():
                logger.warning("ONNX Runtime cannot take over: %s has changed. Start a new session.", self._file)
                raise
            with suppress(Exception):
                self._stand_in = self._stand_in or self._without_engines()
                results = self._stand_in.run(output_names, input_feed, run_options)
                logger.warning("ONNX Runtime ran an input by itself, since an engine refused it: %s", refusal)
                return results
            raise

    def _without_engines(self, saves_model: bool = False) -> Any:
        model, options = self._file or self._model_bytes, self._sess_options
        with nullcontext() if saves_model else _saving_no_model(options):
            return _TheirSession(model, options, self._their_providers or ["CPUExecutionProvider"])

    def _create_inference_session(
        self, providers: Sequence[Any] | None, provider_options: Sequence[Any] | None, *more: Any
    ) -> None:
        """ONNX Runtime calls this to start a session, and again to change its providers."""
        if providers is not None and providers is getattr(self, "_fallback_providers", None):
            # A provider has failed, and ONNX Runtime has said that it retreats to these.
            super()._create_inference_session(providers, provider_options, *more)
            return
        register()
        self._file = Path(self._model_path).absolute() if self._model_path else None
        self._versions = _file_versions(self._file)
        options = self._sess_options = self._sess_options or onnxruntime.SessionOptions()
        named = _options_by_provider(providers or (), provider_options)
        ours = {name: value for name, value in named.get(PROVIDER, {}).items() if name not in ("device_id", "tensors")}
        settings = _as_options({**_settings_implied(named, options), **self._default_settings, **ours})
        device = _device_for("cpu" if _keeps_tensors_on_host(named) else settings.get("device", "auto"))
        _stop_spinning(options)
        available = onnxruntime.get_available_providers()
        if PROVIDER in available:
            others = [(name, each) for name, each in named.items() if name in available and name != PROVIDER]
            chosen = [(PROVIDER, settings | {"device_id": device.ep_metadata["cuda_device_id"]}), *others]
            self._their_providers, self._stand_in = others, None
            if options.optimized_model_filepath:  # ONNX Runtime cannot save a graph that holds engines.
                self._without_engines(saves_model=True)
            if _LIMITING_SETTINGS & settings.keys():
                self._their_providers = None
            with _saving_no_model(options):
                super()._create_inference_session(chosen, None, *more)
        else:
            # Older releases take a plugin only through the session's options, and then only the CPU beside it.
            if not options.has_providers():
                options.add_provider_for_devices([device], settings)
            elif settings:
                warnings.warn("These SessionOptions have a provider already, whose settings stand.", stacklevel=3)
            super()._create_inference_session(None, None, *more)


def patch(**settings: Any) -> None:
    """Makes `onnxruntime.InferenceSession` our class, in modules that have imported it already too.

    `settings` are the defaults of every session made afterwards.
    """
    register()
    _as_options(settings)
    InferenceSession._default_settings = settings
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if names.get("InferenceSession") is _TheirSession and not name.startswith("onnxruntime.capi"):
            names["InferenceSession"] = InferenceSession
