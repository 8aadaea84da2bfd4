"""Includes point one way, as the table in docs/architecture.md says."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
BASE = {"kiln", "support"}
GRAPHS = BASE | {"ir", "passes", "precision", "backends"}
ALLOWED = {
    "include/kiln": {"kiln"},
    "src/support": BASE,
    "src/ir": BASE,
    "src/data": BASE,
    "src/readers": BASE | {"ir"},
    "src/passes": BASE | {"ir"},
    "src/precision": BASE | {"ir", "passes"},
    "src/backends": BASE | {"ir", "passes"},
    "src/export": BASE | {"ir", "passes", "readers"},
    "src/config": BASE | {"ir", "data", "passes"},
    "src/engine_file": GRAPHS | {"config"},
    "src/plan": GRAPHS | {"config", "engine_file"},
    "src/execute": GRAPHS | {"engine_file", "plan"},
    "src/compile": GRAPHS | {"readers", "config", "engine_file", "plan", "execute"},
    "src/refit": GRAPHS | {"data", "readers", "engine_file", "plan", "execute", "compile"},
    "src/api": GRAPHS | {"readers", "export", "config", "engine_file", "plan", "execute", "compile", "refit"},
    "src/inspection": GRAPHS | {"plan", "execute", "api"},
    "src/repository": BASE | {"data", "config"},
    "src/c_api": BASE,
    "src/cli": BASE,
    "src/plugins": BASE,
    "python": BASE,
}


def test_every_folder_has_a_rule():
    assert {f"src/{folder.name}" for folder in (ROOT / "src").iterdir() if folder.is_dir()} <= ALLOWED.keys()


def test_includes_point_one_way():
    parts = {Path(folder).name for folder in ALLOWED}
    wrong = [
        f"{path.relative_to(ROOT)} includes {part}"
        for folder, allowed in ALLOWED.items()
        for path in (ROOT / folder).rglob("*.[ch]pp")
        for part in re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE)
        if part in parts - allowed - {Path(folder).name}
    ]
    assert wrong == []
