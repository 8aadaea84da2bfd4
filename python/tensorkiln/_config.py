import copy
import json
import os
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from . import _native
from ._arrays import host_array
from ._calibration import CalibratorAdapter, metric_function, stream_opener
from ._custom_ops import add_custom_op
from ._errors import InvalidError
from ._input import Input
from ._paths import native_path


class Precision(str, Enum):
    """The arithmetic of an engine or a layer. Plain strings, in any case, are accepted wherever this is."""

    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    FP8 = "fp8"

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def _missing_(cls, value: object) -> "Precision":
        for member in cls:
            if str(value).lower() == member.value:
                return member
        raise InvalidError(f"Unknown precision {value!r}; choose from {', '.join(cls)}.")


def plain(value: object) -> object:
    """The JSON form of the values that `json` has none for."""
    if isinstance(value, os.PathLike):
        return native_path(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise TypeError(type(value).__name__)


PATH_SETTINGS = ("calibration", "calibration_cache", "dump_ir", "params", "timing_cache", "validation")


def holds_objects(name: str, value: Any) -> bool:
    """Whether a setting's value is one that JSON cannot carry."""
    if value is None:
        return False
    if isinstance(value, str | os.PathLike):
        # JSON is UTF-8, which the name of a file need not be.
        return name in PATH_SETTINGS and re.search("[\udc80-\udcff]", native_path(value)) is not None
    if name == "inputs":
        return isinstance(value, Input) or (
            isinstance(value, list | tuple) and any(isinstance(item, Input) for item in value)
        )
    if name in ("constants", "params"):
        return isinstance(value, Mapping)
    return name in ("calibration", "validation", "calibrator", "custom_ops") or (name == "metric" and callable(value))


def set_object(native: _native.Config, name: str, value: Any) -> None:
    match name:
        case _ if isinstance(value, str | os.PathLike):
            native.set(name, native_path(value))
        case "inputs":
            for item in [value] if isinstance(value, Input) else value:
                if not isinstance(item, Input):
                    raise InvalidError(f"inputs must be tensorkiln.Input objects, not {item!r}.")
                native.add_input(item)
        case "constants" | "params":
            setter = native.set_param if name == "params" else native.set_constant
            for key, array in value.items():
                setter(key, host_array(array, key))
        case "calibration":
            native.set_calibration(stream_opener(value, name))
        case "validation":
            native.set_validation(stream_opener(value, name))
        case "calibrator":
            native.set_calibrator(CalibratorAdapter(value))
        case "custom_ops":
            for op in value if isinstance(value, list | tuple) else [value]:
                add_custom_op(native, op)
        case "metric":
            native.set_metric(metric_function(value))


def split_objects(settings: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """The settings that JSON cannot carry, under our names for them, and the others as JSON."""
    objects, as_json = {}, {}
    for key, value in settings.items():
        name = {"int8_calibrator": "calibrator", "calibration_dataset": "calibration"}.get(key, key)
        if not holds_objects(name, value):
            as_json[key] = value
        elif name != key and settings.get(name) is not None:
            raise InvalidError(f"Give {name} or {key}, not both.")
        else:
            set_object(_native.Config(), name, value)
            objects[name] = value
    try:
        return objects, json.dumps(as_json, default=plain, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"A value given for {' or '.join(as_json)} cannot be a setting: {error}") from None


def environment(mapping: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in mapping.items() if value is not None}


# These compare by value; the other objects, by identity.
ARRAY_SETTINGS = ("inputs", "constants", "params")
DEFAULTS: dict[str, Any] = {
    "cuda_graph": True,
    "fallback": "cpu",
    "max_workspace_bytes": 1 << 30,
    "metric": "l2",
    "min_segment_size": 3,
    "optimization_level": 3,
    "replan": True,
    "strict_types": False,
}


class Config:
    """The settings of a build, checked when they are given. Immutable, and compared by value.

    Each setting (docs/settings.md, or `kiln build --help`) is a keyword and an attribute. None means unset.
    """

    __slots__ = ("_objects", "_values")
    _objects: dict[str, Any]
    _values: dict[str, Any]

    def __init__(self, **settings: Any) -> None:
        self._objects, text = split_objects(settings)
        self._values = json.loads(_native.config_from_json(text).to_json())

    @classmethod
    def from_json(cls, source: Mapping[str, Any] | str | os.PathLike[str]) -> "Config":
        """From a JSON object, or the path of a file that holds one. Adlik's spellings are accepted."""
        if isinstance(source, Mapping):
            return cls(**source)
        if not isinstance(source, str | os.PathLike):
            raise InvalidError(f"from_json takes a mapping or a path, not a {type(source).__name__}.")
        return cls._of(_native.config_from_file(native_path(source)))

    @classmethod
    def from_env(cls, mapping: Mapping[str, str] = os.environ) -> "Config":
        """From `KILN_` variables, and Adlik's bare ones. Other variables are ignored."""
        return cls._of(_native.config_from_env(environment(mapping)))

    @classmethod
    def _of(cls, native: _native.Config) -> "Config":
        return cls(**json.loads(native.to_json()))

    def _to_native(self, only_values: bool = False) -> _native.Config:
        native = _native.Config()
        native.update(json.dumps(self._values))
        for name, value in self._objects.items():
            if name in ARRAY_SETTINGS or not only_values:
                set_object(native, name, value)
        return native

    def replace(self, **settings: Any) -> "Config":
        """A copy with these settings changed."""
        return Config(**{**self._values, **self._objects, **settings})

    def to_dict(self) -> dict[str, Any]:
        """The settings that differ from their defaults, as JSON would hold them."""
        settings: dict[str, Any] = json.loads(self._to_native().to_json())
        return settings

    def __getattr__(self, name: str) -> Any:
        if name not in (*_native.settings(), "custom_ops"):
            raise AttributeError(f"There is no setting {name!r}.")
        if name in self._objects:
            return self._objects[name]
        value = copy.deepcopy(self._values.get(name, DEFAULTS.get(name)))
        if name == "inputs" and value:
            return [Input(**fields) for fields in value]
        return Precision(value) if name == "precision" and value else value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Config):
            return NotImplemented
        opaque = (self._objects.keys() | other._objects.keys()) - set(ARRAY_SETTINGS)
        same_objects = all(self._objects.get(name) is other._objects.get(name) for name in opaque)
        return same_objects and self._to_native(only_values=True).equals(other._to_native(only_values=True))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in (self._values | self._objects).items())})"
