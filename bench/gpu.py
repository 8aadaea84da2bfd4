"""GPU latency of the benchmark networks, each engine checked against ONNX Runtime in FP32.

python bench/gpu.py resnet50_random:1,8,128 bert_base:1,32 --peer compile

A figure is the median device time of single runs, each a CUDA graph, with the inputs already on the GPU. Run it alone
on the card: other work misleads both tuners.
"""

import argparse
import json
import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnxruntime
import tensorkiln
import torch
from models import MODELS, model_path, sample_inputs

WARM_RUNS, TIMED_RUNS = 40, 60
# Relative L2 error. Random weights amplify rounding, and INT8's far more than trained ones do.
LIMITS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 1e-1, "int8": 5e-1}


@dataclass
class Result:
    model: str
    batch: int
    precision: str
    milliseconds: float
    error: float
    kernels: int
    build_seconds: float
    peer_milliseconds: float | None = None


def median_of(timed_run: Callable[[], float]) -> float:
    return statistics.median([timed_run() for _ in range(WARM_RUNS + TIMED_RUNS)][WARM_RUNS:])


def build(name: str, batches: list[int], arguments: argparse.Namespace) -> tensorkiln.Engine:
    """For every batch from the first to the last of `batches`, tuned above all for the middle one."""
    feeds = sample_inputs(name)
    sizes = {"min": batches[0], "opt": batches[len(batches) // 2], "max": batches[-1]}
    inputs = []
    for key, array in feeds.items():
        shapes: dict[str, Any] = {bound: (size, *array.shape[1:]) for bound, size in sizes.items()}
        inputs.append(tensorkiln.Input(key, **shapes))
    settings: dict[str, Any] = {"precision": arguments.precision, "optimization_level": arguments.level}
    if arguments.precision == "int8":
        settings |= {"calibration": [sample_inputs(name, batches[0], seed=1)], "calibrator": "minmax"}
    return tensorkiln.build(model_path(name), device="cuda", inputs=inputs, **settings)


def measure(engine: tensorkiln.Engine, name: str, batch: int, profile: bool) -> tuple[float, float]:
    """Milliseconds, and the error of the first and last samples as the timed runs left them."""
    feeds, context = sample_inputs(name, batch), engine.context()
    rows = sorted({0, batch - 1})
    oracle = onnxruntime.InferenceSession(model_path(name), providers=["CPUExecutionProvider"])
    expected = oracle.run(None, {key: array[rows] for key, array in feeds.items()})[0]
    output = torch.full((batch, *expected.shape[1:]), torch.nan, device="cuda")
    for key, array in feeds.items():
        context.bind(key, torch.from_numpy(array).cuda())
    context.bind(engine.outputs[0].name, output)
    milliseconds = median_of(context.timed_run)
    error = np.linalg.norm(output[rows].cpu().numpy() - expected) / np.linalg.norm(expected)
    if profile:
        times = np.median([context.profile() for _ in range(5)], axis=0)
        for layer, spent in zip(engine.layers, times, strict=True):
            print(f"  {1000 * spent:8.1f} us  {layer.op:14} {layer.kernel:44} {layer.name}")
    return milliseconds, float(error)


def peer_run(name: str, batch: int, precision: str, mode: str) -> Callable[[], float]:
    """Times one replay of PyTorch's CUDA graph, channels last, with inputs already in the network's type."""
    import networks

    dtype = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16}.get(precision, torch.float16)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    network: Any = networks.create(name).to("cuda", dtype)
    inputs: list[Any] = [torch.from_numpy(array).cuda() for array in sample_inputs(name, batch).values()]
    if MODELS[name].kind == "image":
        network.to(memory_format=torch.channels_last)
        inputs = [inputs[0].to(dtype, memory_format=torch.channels_last)]
    elif MODELS[name].kind == "text":
        inputs[1] = None  # With no mask, PyTorch can use its fastest attention.
    if mode != "eager":
        torch.compiler.reset()
        options: dict[str, Any] = {"freezing": True, "max_autotune": mode == "max-autotune"}
        network = torch.compile(network, dynamic=False, options=options)
    graph, cuda = torch.cuda.CUDAGraph(), vars(torch.cuda)
    with torch.no_grad():
        for _ in range(3):
            network(*inputs)
        with torch.cuda.graph(graph):
            network(*inputs)

    def timed_run(_held: object = (network, inputs)) -> float:
        start, end = cuda["Event"](enable_timing=True), cuda["Event"](enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return timed_run


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="MODEL:BATCH[,BATCH...]")
    parser.add_argument("--precision", choices=LIMITS, default="fp16")
    parser.add_argument("--level", type=int, default=3, help="the optimization level")
    parser.add_argument("--peer", choices=["eager", "compile", "max-autotune"], help="time PyTorch too")
    parser.add_argument("--one-engine", action="store_true", help="one engine for all of a model's batches")
    parser.add_argument("--profile", action="store_true", help="print each layer's time, and the tuner's timings")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    return parser.parse_args(words)


def run_case(case: str, arguments: argparse.Namespace) -> list[Result]:
    name, _, listed = case.partition(":")
    batches, results = sorted(map(int, (listed or "1").split(","))), []
    model_path(name)
    for group in [batches] if arguments.one_engine else [[batch] for batch in batches]:
        start = time.perf_counter()
        engine = build(name, group, arguments)
        seconds = time.perf_counter() - start
        for batch in group:
            milliseconds, error = measure(engine, name, batch, arguments.profile)
            result = Result(name, batch, arguments.precision, milliseconds, error, len(engine.layers), seconds)
            if arguments.peer:
                result.peer_milliseconds = median_of(peer_run(name, batch, arguments.precision, arguments.peer))
            print(json.dumps(asdict(result)) if arguments.json else describe(result), flush=True)
            results.append(result)
    return results


def describe(result: Result) -> str:
    line = (
        f"{result.model:16} batch {result.batch:<4}{result.precision} {result.milliseconds:7.3f} ms  "
        f"error {result.error:.1e}  {result.kernels:3} layers  built in {result.build_seconds:4.1f} s"
    )
    if peer := result.peer_milliseconds:
        line += f"  PyTorch {peer:.3f} ms ({peer / result.milliseconds:.2f}x)"
    return line


def main() -> None:
    arguments = parse_arguments()
    if arguments.profile:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("tensorkiln").setLevel(logging.DEBUG)
    results = [result for case in arguments.cases for result in run_case(case, arguments)]
    if wrong := [f"{r.model}:{r.batch}" for r in results if not r.error < LIMITS[r.precision]]:
        raise SystemExit(f"error above {LIMITS[arguments.precision]}: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
