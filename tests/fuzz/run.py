"""Runs each fuzzer for a given processor time. `make fuzz` sets it up."""

import argparse
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from seeds import LARGEST, SOURCES, TESTS, seeds_of, stand_in_machine

QUICK = "malloc_context_size=2 detect_stack_use_after_return=0 quarantine_size_mb=16"
SANITIZERS = {"ASAN_OPTIONS": QUICK, "UBSAN_OPTIONS": "print_stacktrace=1"}


def processor_time():
    return os.times().children_user + os.times().children_system


def fuzz(program, target, folder, seconds):
    corpus, findings = folder / "corpus" / target, folder / "findings"
    if not corpus.exists():
        seeds = seeds_of(target)
        corpus.mkdir(parents=True)
        for seed in seeds:
            (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    findings.mkdir(exist_ok=True)
    flags = [f"-max_len={LARGEST}", "-timeout=20", f"-artifact_prefix={findings}/{target}-"]
    environment = stand_in_machine(folder) | SANITIZERS | {"KILN_FUZZ": target, "KILN_FUZZ_STAND_IN": "1"}

    def run(*arguments):
        return subprocess.run([program, *flags, *arguments], env=environment, capture_output=True, check=False)

    if (empty := run("-runs=0")).returncode != 0:
        sys.exit(f"The fuzzer for {target} fails on an empty input:\n{empty.stderr.decode(errors='replace')}")
    end, inputs = processor_time() + seconds, 0
    while (left := end - processor_time()) > 0:
        log = run(corpus, "-fork=1", "-ignore_crashes=1", f"-max_total_time={int(left) + 1}").stderr
        inputs += max(map(int, re.findall(rb"^#(\d+): cov", log, re.MULTILINE)), default=0)
        if inputs == 0:
            sys.exit(f"The fuzzer for {target} did not start:\n{log.decode(errors='replace')}")
    # An input that was only slow because the machine was busy, or that has been fixed since, is no finding.
    for path in sorted(path for path in findings.glob(f"{target}-*") if not path.suffix):
        if (result := run(path)).returncode == 0:
            path.unlink()
            path.with_suffix(".log").unlink(missing_ok=True)
        else:
            path.with_suffix(".log").write_bytes(result.stderr)
    faults = len(list(findings.glob(f"{target}-*.log")))
    print(f"{target}: {inputs} inputs in {seconds} s, {faults} findings", flush=True)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(SOURCES)}; by default all")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--program", type=Path, default=TESTS.parent / "build/sanitize/bin/kiln_fuzz")
    parser.add_argument("--folder", type=Path, default=TESTS.parent / "build/fuzz")
    given = parser.parse_args()
    if sum(fuzz(given.program, target, given.folder, given.seconds) for target in given.targets or SOURCES):
        sys.exit(f"The findings and their reports are in {given.folder}/findings.")


if __name__ == "__main__":
    main()
