"""A pytest plugin that keeps the small ONNX models that tests build, and their engines, in KILN_SEED_FOLDER."""

import collections
import hashlib
import json
import os
from pathlib import Path

import onnx
import pytest

import tensorkiln

SETTINGS = ("outputs", "dims", "state", "padding_mask", "precision", "weight_precision", "seed", "disable_passes")
MOST_OF_A_KIND, LARGEST_MODEL = 2, 1 << 17

seen = collections.Counter()


def record(model, engine, settings):
    chosen = {name: settings[name] for name in SETTINGS if settings.get(name)}
    kind = str((sorted({node.op_type for node in model.graph.node}), chosen, "calibration" in settings))
    stem = Path(os.environ["KILN_SEED_FOLDER"], hashlib.sha1(model.SerializeToString() + kind.encode()).hexdigest())
    if seen[kind] < MOST_OF_A_KIND and not stem.with_suffix(".onnx").exists():
        seen[kind] += 1
        onnx.save(model, stem.with_suffix(".onnx"))
        stem.with_suffix(".json").write_text(json.dumps(chosen))
        engine.save(stem.with_suffix(".kiln"))


@pytest.fixture(autouse=True)
def recorded_builds(monkeypatch):
    def build(model, *arguments, real=tensorkiln.build, **settings):
        engine = real(model, *arguments, **settings)
        if isinstance(model, Path) and model.suffix == ".onnx":
            model = model.read_bytes()
        if isinstance(model, bytes) and len(model) < LARGEST_MODEL:
            model = onnx.load_from_string(model)
        if isinstance(model, onnx.ModelProto) and model.ByteSize() < LARGEST_MODEL and not engine.calibrating:
            record(model, engine, settings)
        return engine

    monkeypatch.setattr(tensorkiln, "build", build)
