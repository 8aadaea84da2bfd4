"""Model repositories in the layout of NVIDIA's Triton Inference Server, and the build requests that fill them."""

import operator
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _native
from ._config import Config, environment, split_objects
from ._engine import Engine
from ._fallback import offer_frameworks
from ._paths import PathLike, native_path, python_path
from ._reporting import ProgressCallback, Reporter


@dataclass(frozen=True)
class Published:
    """A version's number, its folder, and the zip archive of the model at that version."""

    version: int
    folder: Path
    archive: Path


def destination(
    export_path: PathLike,
    model_name: str,
    version: int | None,
    input_formats: Sequence[str | None],
    input_signatures: Sequence[str] = (),
    output_signatures: Sequence[str] = (),
) -> tuple[str, str, int | None, list[str], list[str], list[str]]:
    number = None if version is None else operator.index(version)
    return (
        native_path(export_path),
        model_name,
        number,
        [label or "" for label in input_formats],
        [*input_signatures],
        [*output_signatures],
    )


def publish(
    engine: Engine,
    export_path: PathLike,
    model_name: str,
    *,
    version: int | None = None,
    input_formats: Sequence[str | None] = (),
) -> Published:
    """Adds a version, by default the highest plus one. It appears whole or not at all, and never replaces another.

    `input_formats` labels each input "channels_first", "channels_last" or None. Nothing is converted.
    """
    callbacks = _native.Config()
    with closing(Reporter(None)) as reporter:
        callbacks.set_callbacks(reporter.log, reporter.progress)
        where = destination(export_path, model_name, version, input_formats)
        number, folder, archive = _native.publish(engine._native, where, callbacks)
    return Published(number, python_path(folder), python_path(archive))


@dataclass(frozen=True)
class BuildRequest:
    """A model, its settings and where to publish it, with the keys of Adlik's model compiler."""

    input_model: PathLike
    export_path: PathLike
    model_name: str
    version: int | None = None
    input_formats: Sequence[str | None] = ()
    input_shapes: Sequence[Sequence[int]] = ()
    config: Config = field(default_factory=Config)
    input_signatures: Sequence[str] = ()
    output_signatures: Sequence[str] = ()

    @classmethod
    def _of(cls, fields: tuple[Any, ...], **objects: Any) -> "BuildRequest":
        model, export_path, name, version, labels, inputs, outputs, shapes, native = fields
        formats = tuple(label or None for label in labels)
        config = Config._of(native).replace(**objects)
        return cls(model, export_path, name, version, formats, tuple(shapes), config, tuple(inputs), tuple(outputs))

    @classmethod
    def from_json(cls, source: Mapping[str, Any] | PathLike) -> "BuildRequest":
        """From a mapping, or from the path of a JSON file."""
        if not isinstance(source, Mapping):
            return cls._of(_native.request_from_file(native_path(source)))
        objects, text = split_objects(source)
        return cls._of(_native.request_from_json(text), **objects)

    @classmethod
    def from_env(cls, mapping: Mapping[str, str] = os.environ) -> "BuildRequest":
        """From variables such as MODEL_NAME, ONNX_PATH and EXPORT_PATH. One with KILN_ in front wins."""
        return cls._of(_native.request_from_env(environment(mapping)))

    def run(self, *, progress: ProgressCallback | None = None) -> Published:
        """Builds the model and publishes it."""
        native = self.config._to_native()
        offer_frameworks(native)
        where = destination(
            self.export_path,
            self.model_name,
            self.version,
            self.input_formats,
            self.input_signatures,
            self.output_signatures,
        )
        with closing(Reporter(progress)) as reporter:
            native.set_callbacks(reporter.log, reporter.progress)
            model, shapes = native_path(self.input_model), list(self.input_shapes)
            number, folder, archive = _native.run_request(model, where, shapes, native)
        return Published(number, python_path(folder), python_path(archive))
