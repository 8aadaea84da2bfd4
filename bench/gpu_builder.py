"""What surrounds the GPU kernels: times to build and load, memory, shape ranges and the cost of a call from Python.

python bench/gpu_builder.py [build memory ranges shapes call]
"""

import argparse
import functools
import multiprocessing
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
    seconds = timed(lambda: tensorkiln.load(folder / "engine.kiln"))[1]
    print(
        f"{name} batch {batch}: built in {cold:.1f} s cold, {warm:.1f} s warm; loaded in {seconds:.2f} s; "
        f"{tuned:.3f} ms tuned, {untimed:.3f} at level 0 ({untimed / tuned:.2f}x)"
    )


def report_builds() -> None:
    for name, batch in (RESNET, 8), (BERT, 1):
        with tempfile.TemporaryDirectory() as folder:
            report_build_of(name, batch, Path(folder))


def memory_taken(path: Path, feeds: dict[str, Any]) -> int:
    """By a load and a few runs on host arrays, in a process that has only created CUDA's context."""
    free = torch.cuda.mem_get_info()[0]
    engine = tensorkiln.load(path)
    for _ in range(3):
        engine.run(feeds)
    return int(free - torch.cuda.mem_get_info()[0])


def report_memory() -> None:
    for name, batch, precision in (RESNET, 8, "fp16"), (RESNET, 8, "fp32"), (BERT, 1, "fp16"):
        engine = build(name, [batch], precision)
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as fresh:
            engine.save(path := Path(folder, "engine.kiln"))
            taken, use = fresh.apply(memory_taken, (path, sample_inputs(name, batch))), engine.memory_use
        print(
            f"{name} batch {batch} {precision}: {taken / MIB:.0f} MiB taken; reported are {use.weights / MIB:.1f} of "
            f"weights, {use.activations / MIB:.1f} of activations and {use.workspace / MIB:.1f} of workspace"
        )


def report_ranges() -> None:
    batches = [1, 8, 128]
    engine = build(RESNET, batches)
    for batch in batches:
        ranged, fixed = (checked_milliseconds(e, RESNET, batch) for e in (engine, build(RESNET, [batch])))
        print(f"{RESNET} batch {batch}: {ranged:.3f} ms from one engine for 1 to 128, {fixed:.3f} from its own")


def report_shapes(runs: int = 1000) -> None:
    """Each run of a stream of random shapes, against later runs of its shape. From the call until the GPU is done."""
    dims = {"batch": (1, 8, 32), "length": (8, 128, 256)}
    engine = tensorkiln.build(model_path(BERT), device="cuda", precision="fp16", dims=dims)
    random = np.random.default_rng(0)
    shapes = [(32, 256), *zip(random.integers(1, 33, runs), random.integers(8, 257, runs), strict=True)]
    feeds = [{k: torch.from_numpy(v).cuda() for k, v in sample_inputs(BERT, *shape).items()} for shape in shapes]

    def milliseconds(inputs: dict[str, Any]) -> float:
        return 1000 * timed(lambda: (engine.run(inputs), torch.cuda.synchronize()))[1]

    first = np.array([milliseconds(inputs) for inputs in feeds][1:])
    warmed = np.array([min(milliseconds(inputs) for _ in range(4)) for inputs in feeds[1:]])
    print(f"{BERT}, {runs} random shapes, at the median, at p99 and at worst:")
    figures = {"ms": first, "ms warmed": warmed, "ms more than warmed": first - warmed, "times warmed": first / warmed}
    for unit, values in figures.items():
        print(*(f"{value:7.2f}" for value in np.percentile(values, [50, 99, 100])), unit)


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
    reports = {
        "build": report_builds,
        "memory": report_memory,
        "ranges": report_ranges,
        "shapes": report_shapes,
        "call": report_call,
    }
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
