"""The user's calibration and validation data, as batches of a signature's own inputs."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ._calibration import is_array
from ._config import Config
from ._errors import InvalidError
from ._tensorflow_graph import FlatSignature

Batch = dict[str, Any]
# A larger batch is run in parts of this size, which bounds the memory that the original needs.
MOST_ROWS = 32


def read_batches(source: Any, setting: str, most: int | None) -> list[Any]:
    """A stream is read once and kept, since each segment needs all of it."""
    if isinstance(source, str | os.PathLike):
        if not Path(source).is_file():
            raise InvalidError(f"{setting} must be an .npy or .npz file, or batches of inputs, not {source!r}.")
        source = np.load(source)
        if isinstance(source, Mapping):
            source = dict(source) if len(source) > 1 else next(iter(source.values()))
    elif callable(source) and not isinstance(source, Iterable):
        source = source()
    return list(islice([source] if is_array(source) or isinstance(source, Mapping) else source, most))


def by_key(batch: Any, specs: Mapping[str, Any]) -> Batch:
    """A batch is a mapping by key, a sequence in the order of the sorted keys, or the one input's value."""
    if not isinstance(batch, Mapping):
        is_sequence = isinstance(batch, list | tuple) and len(batch) == len(specs)
        if is_sequence and len(specs) == 1:
            is_sequence = np.ndim(batch) != next(iter(specs.values())).shape.rank
        batch = dict(zip(sorted(specs), batch if is_sequence else [batch], strict=False))
    if batch.keys() != specs.keys():
        raise InvalidError(f"A batch has {sorted(batch)}, but the signature takes {sorted(specs)}.")
    tensors = {}
    for key, spec in specs.items():
        value = batch[key].numpy() if tf.is_tensor(batch[key]) else batch[key]
        try:
            tensors[key] = tf.convert_to_tensor(value, spec.dtype)
        except (TypeError, ValueError) as error:
            raise InvalidError(f"A batch's {key!r} is not {spec.dtype.name}: {error}") from None
    return tensors


def in_parts(batch: Batch, specs: Mapping[str, Any]) -> list[Batch]:
    """Parts of the size that the signature fixes, if its inputs share a first axis."""
    rows = {len(tensor) for tensor in batch.values() if tensor.shape.rank}
    fixed = {spec.shape[0] for spec in specs.values() if spec.shape.rank}
    if len(rows) != 1 or len(fixed) != 1:
        return [batch]
    (count,), (size,) = rows, fixed
    step = size or MOST_ROWS
    starts = range(0, count - (count % size if size else 0), step)
    parts = [{key: x[start : start + step] if x.shape.rank else x for key, x in batch.items()} for start in starts]
    return parts or [batch]


def fitted(batches: list[Any], specs: Mapping[str, Any]) -> Iterator[Batch]:
    for batch in batches:
        for part in in_parts(by_key(batch, specs), specs):
            for key, spec in specs.items():
                if not spec.shape.is_compatible_with(part[key].shape):
                    raise InvalidError(f"A batch's {key!r} has the shape {part[key].shape}, not {spec.shape}.")
            yield part


def fitting_data(flats: Mapping[str, FlatSignature], config: Config) -> dict[str, dict[str, list[Batch]]]:
    """For each signature that is to be converted, each setting's batches. One that they do not fit is left out."""
    limits = {"calibration": config.calibration_iters, "validation": None}
    read = {
        name: read_batches(getattr(config, name), name, most)
        for name, most in limits.items()
        if getattr(config, name) is not None
    }
    data, misfits = {}, []
    for key in [config.signature] if config.signature else flats:
        try:
            data[key] = {name: list(fitted(batches, flats[key].specs)) for name, batches in read.items()}
        except InvalidError as error:
            misfits.append(f"The data do not fit the signature {key!r}. {error}")
    if not data:
        raise InvalidError("\n".join(misfits))
    for misfit in misfits:
        logging.getLogger("tensorkiln").warning("%s It is left as it was.", misfit)
    return data
