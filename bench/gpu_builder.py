"""What surrounds the GPU kernels: times to build and load, memory, shape ranges and the cost of a call from Python.

python bench/gpu_builder.py [build ranges shapes call]
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from gpu_measure import LIMITS, BoundEngine, build
from models import model_path, sample_inputs

import tensorkiln

T = TypeVar("T")
RESNET, BERT, MIB = "resnet50_random", "bert_base", 2**20


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def checked_milliseconds(engine: tensorkiln.Engine, name: str, batch: int) -> float:
    bound = BoundEngine(engine, name, batch)
    milliseconds = bound.milliseconds()
    if not bound.error() < LIMITS["fp16"]:
        raise SystemExit(f"{name} at batch {batch} has an error of {bound.error()}")
    return milliseconds


def report_build_of(name: str, batch: int, folder: Path) -> None:
    model_path(name)
    make = functools.partial(build, name, [batch], timing_cache=str(folder))
    cold = timed(make)[1]
    engine, warm = timed(make)
    tuned = checked_milliseconds(engine, name, batch)
    untimed = checked_milliseconds(make(optimization_level=0), name, batch)
    engine.save(folder / "engine.kiln")
    feeds = sample_inputs(name, batch)
    free = torch.cuda.mem_get_info()[0]
    loaded, seconds = timed(lambda: tensorkiln.load(folder / "engine.kiln"))
    loaded.run(feeds)
    taken, use = free - torch.cuda.mem_get_info()[0], loaded.memory_use
    print(
        f"{name} batch {batch}: built in {cold:.1f} s cold, {warm:.1f} s warm; loaded in {seconds:.2f} s; "
        f"{tuned:.3f} ms tuned, {untimed:.3f} at level 0 ({untimed / tuned:.2f}x); {taken / MIB:.0f} MiB taken for "
        f"{use.weights / MIB:.0f} of weights, {use.activations / MIB:.0f} of activations and "
        f"{use.workspace / MIB:.0f} of workspace"
    )


def report_builds() -> None:
    for name, batch in (RESNET, 8), (BERT, 1):
        with tempfile.TemporaryDirectory() as folder:
            report_build_of(name, batch, Path(folder))


def report_ranges() -> None:
    batches = [1, 8, 128]
    engine = build(RESNET, batches)
    for batch in batches:
        ranged, fixed = (checked_milliseconds(e, RESNET, batch) for e in (engine, build(RESNET, [batch])))
        print(f"{RESNET} batch {batch}: {ranged:.3f} ms from one engine for 1 to 128, {fixed:.3f} from its own")


def report_shapes(runs: int = 200) -> None:
    """By the host's clock, from the call until the GPU is done."""
    dims = {"batch": (1, 8, 32), "length": (8, 128, 256)}
    engine = tensorkiln.build(model_path(BERT), device="cuda", precision="fp16", dims=dims)
    random = np.random.default_rng(0)
    shapes = [(32, 256), *zip(random.integers(1, 33, runs), random.integers(8, 257, runs), strict=True)]
    feeds = [{k: torch.from_numpy(v).cuda() for k, v in sample_inputs(BERT, *shape).items()} for shape in shapes]

    def milliseconds(inputs: dict[str, Any]) -> float:
        return 1000 * timed(lambda: (engine.run(inputs), torch.cuda.synchronize()))[1]

    first = np.array([milliseconds(inputs) for inputs in feeds][1:])
    warmed = np.array([min(milliseconds(inputs) for _ in range(4)) for inputs in feeds[1:]])
    print(
        f"{BERT}, {runs} random shapes: p99 {np.percentile(first, 99):.2f} ms unseen, "
        f"{np.percentile(warmed, 99):.2f} warmed; a new shape adds {np.median(first - warmed):.2f} ms "
        f"(p99 {np.percentile(first - warmed, 99):.2f}); its ratio to the same shape warmed is "
        f"{np.median(first / warmed):.2f} (p99 {np.percentile(first / warmed, 99):.2f})"
    )


def report_call() -> None:
    """The host's time in a call, on an idle GPU."""
    engine = build(RESNET, [1])
    context, x = BoundEngine(engine, RESNET, 1).context, torch.from_numpy(sample_inputs(RESNET)["x"]).cuda()
    calls: dict[str, Callable[[], object]] = {"Context.enqueue": context.enqueue, "Engine.run": lambda: engine.run([x])}
    for name, call in calls.items():
        times = []
        for _ in range(300):
            times.append(timed(call)[1])
            torch.cuda.synchronize()
        print(f"{name} returns in {1e6 * statistics.median(times):.1f} us")


def main() -> None:
    reports = {"build": report_builds, "ranges": report_ranges, "shapes": report_shapes, "call": report_call}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="*", default=list(reports), metavar="REPORT")
    names = parser.parse_args().reports
    if unknown := [name for name in names if name not in reports]:
        parser.error(f"unknown report {unknown[0]}; choose from {', '.join(reports)}")
    torch.zeros(1, device="cuda")  # Creating CUDA's context is no part of any figure.
    for name in names:
        reports[name]()


if __name__ == "__main__":
    main()
