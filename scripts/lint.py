"""Runs every linter, on the whole project or on the named files and folders. `make lint` sets it up."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = [".ci", "bench", "examples", "include", "python", "scripts", "src", "tests"]
# The compile commands are the build compiler's, and Clang refuses some of GCC's flags.
NOT_FOR_CLANG = re.compile(r"-Werror|-fno-tree-.*|-fno-semantic-interposition|-fschedule-.*|--param.*")

Job = tuple[str, list[str]]


def files_below(paths: list[Path]) -> list[Path]:
    return sorted(file for path in paths for file in [path, *path.rglob("*")] if file.is_file())


def sources_of(unit: Path) -> list[Path]:
    """The project's files that a translation unit stands for: a unity file's includes, or else itself."""
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name).resolve() for name in re.findall(r'#include "(.*)"', unit.read_text())]


def tidy_jobs(build: Path, files: list[Path]) -> list[Job]:
    targets = subprocess.run(["ninja", "-C", build, "-t", "targets", "all"], capture_output=True, text=True, check=True)
    if generated := re.findall(r"^(\S+\.inc): CUSTOM_COMMAND", targets.stdout, re.MULTILINE):
        subprocess.run(["ninja", "-C", build, *generated], stdout=subprocess.DEVNULL, check=True)
    jobs = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if sources := [source for source in sources_of(Path(entry["file"])) if source in files]:
            words = shlex.split(entry["command"])
            flags = [flag for flag in words[1 : words.index("-o")] if not NOT_FOR_CLANG.fullmatch(flag)]
            command = ["clang-tidy-19", "--quiet", f"--config-file={ROOT}/.clang-tidy", entry["file"], "--", *flags]
            name = (sources[0].parent if len(sources) > 1 else sources[0]).relative_to(ROOT)
            jobs.append((f"clang-tidy {name}", [*command, "-w"]))
    return jobs


def quick_jobs(files: list[Path]) -> list[Job]:
    def having(*suffixes: str) -> list[str]:
        return [str(file) for file in files if file.name.endswith(suffixes)]

    module, python = [sys.executable, "-m"], having(".py", ".pyi")
    cpp, shell = having(".cpp", ".hpp", ".cuh", ".cu", ".c", ".h"), having(".sh") + having("run")
    jobs = [
        (cpp, ("clang-format", ["clang-format-19", "--dry-run", "--Werror", *cpp])),
        (python, ("ruff check", [*module, "ruff", "check", *python])),
        (python, ("ruff format", [*module, "ruff", "format", "--diff", *python])),
        (python, ("mypy", [*module, "mypy"])),
        (shell, ("shellcheck", ["shellcheck", *shell])),
    ]
    return [job for subjects, job in jobs if subjects]


def passes(job: Job) -> bool:
    name, command = job
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    print(f"ok      {name}" if result.returncode == 0 else f"FAILED  {name}\n{result.stdout}", flush=True)
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT / folder for folder in FOLDERS])
    parser.add_argument("--build", type=Path, help="a configured build folder; without one, clang-tidy is left out")
    arguments = parser.parse_args()
    if missing := [str(path) for path in arguments.paths if not path.exists()]:
        parser.error(f"there is no {missing[0]}")
    files = files_below([path.resolve() for path in arguments.paths])
    jobs = quick_jobs(files) + (tidy_jobs(arguments.build, files) if arguments.build else [])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, jobs)).count(False)
    sys.exit(f"{failures} of {len(jobs)} checks failed." if failures else 0)


if __name__ == "__main__":
    main()
