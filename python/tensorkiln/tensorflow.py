"""Engines inside a SavedModel, as TF-TRT has them. Importing this module loads the op that runs them."""

import json
import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from ._build import build
from ._config import Config
from ._errors import InvalidError
from ._input import Input
from ._paths import PathLike, plugin_path
from ._tensorflow_data import fitting_data
from ._tensorflow_graph import (
    FlatSignature,
    control_inputs,
    data_inputs,
    make_node,
    needed_nodes,
    tensors_at,
    with_inputs,
)
from ._tensorflow_segments import Segment, Segmenter, names_node

__all__ = ["convert"]

tf.load_op_library(str(plugin_path("tensorflow")))

_logger = logging.getLogger("tensorkiln")
_LOAD_SETTINGS = ("device", "threads", "cuda_graph", "replan")
# These would change a signature, or need code that a SavedModel cannot hold.
_REFUSED_SETTINGS = ("outputs", "constants", "dims", "preprocess", "plugins", "custom_ops")


class _Conversion:
    """Turns one signature's segments into engine ops. `original` is a copy of it that may be run, and so changed."""

    def __init__(self, flat: FlatSignature, original: Any, config: Config, data: Mapping[str, list[Any]]) -> None:
        self.flat, self.original, self.config, self.data = flat, original, config, data
        by_position = dict(enumerate(sorted(flat.specs)))
        self.described = {each.name or by_position.get(i): each for i, each in enumerate(config.inputs or ())}

    def run(self, values: Mapping[str, Any]) -> int:
        specs = dict(self.flat.specs)
        for key in filter(self.described.get, self.flat.specs):
            given = self.described[key]
            if (shape := given.shape or given.max or given.opt) is not None:
                fixed = [size if given.shape and size >= 0 else None for size in shape]
                specs[key] = tf.TensorSpec(specs[key].shape.merge_with(fixed), specs[key].dtype, key)
        self.operations = self.flat.operations(specs)
        segments = Segmenter(self.flat, values, self.operations, self.config).run()
        nodes: list[Any] = []
        edges: dict[str, str] = {}
        for number, segment in enumerate(segments):
            nodes.append(self.engine_node(segment, number, is_alone=len(segments) == 1))
            edges |= {edge: f"{nodes[-1].name}:{index}" for index, edge in enumerate(segment.outputs)}
        self.flat.substitute(nodes, edges)
        return len(segments)

    def inputs_for(self, segment: Segment) -> list[Input]:
        """What the user said of the signature's inputs. Nothing bounds an inner tensor, whose sizes may be any."""
        by_edge = {f"{name}:0": self.described.get(key) for key, name in self.flat.inputs.items()}
        inputs = []
        for name, edge in segment.inputs.items():
            shape = tensors_at(self.operations, [edge])[0].shape
            if given := by_edge.get(edge):
                inputs.append(Input(name, min=given.min, opt=given.opt, max=given.max, samples=given.samples))
            elif self.config.max_batch_size and shape.rank > 0 and shape[0] is None:
                inputs.append(Input(name, opt=[(self.config.max_batch_size + 1) // 2, *[None] * (shape.rank - 1)]))
        return inputs

    def settings_for(self, segment: Segment) -> dict[str, Any]:
        settings: dict[str, Any] = dict.fromkeys(["exclude", "max_batch_size", "signature", "tags"])
        settings |= {"inputs": self.inputs_for(segment), "outputs": segment.outputs}
        settings["layer_precisions"] = {
            pattern: precision
            for pattern, precision in (self.config.layer_precisions or {}).items()
            if any(names_node(pattern, node) for node in segment.nodes)
        }
        if self.data:
            fetch = self.original.fetcher(list(segment.inputs.values()), self.flat.specs)
            for setting, batches in self.data.items():
                settings[setting] = (
                    {name: tensor.numpy() for name, tensor in zip(segment.inputs, fetch(*batch.values()), strict=True)}
                    for batch in batches
                )
        return settings

    def engine_node(self, segment: Segment, number: int, is_alone: bool) -> Any:
        settings = self.settings_for(segment)
        if self.config.calibration_cache and not is_alone:
            settings["calibration_cache"] = f"{self.config.calibration_cache}.{number}"
        _logger.info("building an engine of %d nodes, from %r on", len(segment.nodes), segment.nodes[0].name)
        engine = build(segment.model, self.config, **settings)
        edges = [segment.inputs[spec.name] for spec in engine.inputs]
        waits = dict.fromkeys(edge for node in segment.nodes for edge in control_inputs(node))
        inputs, outputs = tensors_at(self.operations, edges), tensors_at(self.operations, segment.outputs)
        at_load = {name: value for name, value in self.config.to_dict().items() if name in _LOAD_SETTINGS}
        return make_node(
            self.flat.free_name(f"TensorkilnEngine_{number}"),
            "TensorkilnEngine",
            [*edges, *waits],
            engine={"s": engine.serialize()},
            settings={"s": json.dumps({"device": "auto"} | at_load).encode()},
            input_types={"list": {"type": [tensor.dtype.as_datatype_enum for tensor in inputs]}},
            output_types={"list": {"type": [tensor.dtype.as_datatype_enum for tensor in outputs]}},
            _output_shapes={"list": {"shape": [tensor.shape.as_proto() for tensor in outputs]}},
        )


def _check_settings(config: Config, flats: Mapping[str, FlatSignature]) -> None:
    """Each engine gets only the settings that concern it, so those that concern none are refused here."""
    for name in _REFUSED_SETTINGS:
        if getattr(config, name):
            raise InvalidError(f"{name} cannot be a setting of a conversion, which keeps the model's signatures.")
    if config.signature and config.signature not in flats:
        raise InvalidError(f"The model has no signature {config.signature!r}; it has: {', '.join(flats)}.")
    keys = {key for flat in flats.values() for key in flat.specs}
    for given in config.inputs or ():
        if given.name and given.name not in keys:
            raise InvalidError(f"No signature has the input {given.name!r}; they have: {', '.join(sorted(keys))}.")
        if given.dtype or given.format:
            raise InvalidError("A signature's inputs keep their type and layout.")
    for pattern in [*(config.exclude or ()), *(config.layer_precisions or ())]:
        if not any(names_node(pattern, node) for flat in flats.values() for node in flat.nodes.values()):
            raise InvalidError(f"{pattern!r} matches no node and no op type.")


def _identity_of(flat: FlatSignature) -> tuple[Any, ...]:
    """TensorFlow lists a node's control inputs in an order that differs from one trace to the next."""
    needed = needed_nodes(flat.nodes, flat.outputs + flat.effects)
    nodes = [with_inputs(node, data_inputs(node) + sorted(control_inputs(node))) for node in needed]
    encoded = sorted(node.SerializeToString(deterministic=True) for node in nodes)
    return *encoded, *flat.outputs, *map(id, flat.captures.values()), repr(flat.specs), repr(flat.output_keys)


def convert(saved_model: PathLike, output: PathLike, **settings: Any) -> None:
    """Writes a SavedModel with the same signatures, in which each supported segment is one TensorkilnEngine op.

    `settings` are those of `tensorkiln.build`. Data for them are batches of a signature's own inputs, strings
    included: the original model runs on them to give each segment its own. docs/from-tf-trt.md has the details.
    """
    config = Config(**settings)
    source, target = Path(saved_model).resolve(), Path(output).resolve()
    if not tf.saved_model.contains_saved_model(str(source)):
        raise InvalidError(f"{os.fspath(saved_model)!r} is not the folder of a SavedModel.")
    if target == source:
        raise InvalidError("The converted model needs a folder of its own: it would overwrite the original.")
    model = tf.saved_model.load(str(source), config.tags)
    signatures = dict(model.signatures)
    if not signatures:
        raise InvalidError("The SavedModel has no signature; save it with `signatures=`.")
    flats = {key: FlatSignature(signature) for key, signature in signatures.items()}
    _check_settings(config, flats)
    signatures |= {key: flat.as_signature() for key, flat in flats.items() if flat.embed_reference_variables()}
    changed = {handle for flat in flats.values() for handle in flat.changed_variables()}

    converted: dict[tuple[Any, ...], Any] = {}  # Keras writes one function under two keys.
    for key, data in fitting_data(flats, config).items():
        flat = flats[key]
        values = flat.freeze(changed)
        identity = _identity_of(flat)
        if identity not in converted:
            copy = tf.saved_model.load(str(source), config.tags) if data else None
            original = FlatSignature(copy.signatures[key]) if copy else None
            count = _Conversion(flat, original, config, data).run(values)
            if count == 0:
                _logger.warning("The signature %r has no segment of `min_segment_size` supported nodes.", key)
            converted[identity] = flat.as_signature() if count else signatures[key]
        signatures[key] = converted[identity]
    tf.saved_model.save(model, str(target), signatures)
    if (source / "assets.extra").is_dir():
        shutil.copytree(source / "assets.extra", target / "assets.extra", dirs_exist_ok=True)
