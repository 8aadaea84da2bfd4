"""What the GPU benchmarks share: building a network's engine, timing it and checking its answers."""

import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
import varied_networks
from models import Feeds, model_path, relative_l2, sample_inputs
from numpy.typing import NDArray
from varied_networks import VARIED

import tensorkiln

WARM_RUNS, TIMED_RUNS = 40, 60
# Relative L2 error. Random weights amplify rounding, and INT8's far more than trained ones do.
LIMITS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 1e-1, "int8": 5e-1, "fp8": 5e-1}
EIGHT_BITS, CALIBRATION_BATCH = ("int8", "fp8"), 8


def median_of(timed_run: Callable[[], float]) -> float:
    return statistics.median([timed_run() for _ in range(WARM_RUNS + TIMED_RUNS)][WARM_RUNS:])


def print_timeline(engine: tensorkiln.Engine, context: tensorkiln.Context) -> None:
    """Kernels overlap, so each one's share of a graph's run is the time from the end of the one before to its own."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(3):
            context.timed_run()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = sorted(kernels, key=lambda event: event.time_range.end)[-(len(kernels) // 3) :]
    # The names go astray after a layer of the portable kernels that takes two launches.
    names = [
        f"{layer.op:10} {part:44} {layer.name}"
        for layer in engine.layers
        for part in (["repack"] if layer.kernel.startswith("repack") else []) + [layer.kernel]
    ]
    end = kernels[0].time_range.start
    for kernel, name in zip(kernels, names + [""] * len(kernels), strict=False):
        print(f"  {kernel.time_range.end - end:7.1f} us  {kernel.name:16} {name}", file=sys.stderr)
        end = kernel.time_range.end


def feeds_of(name: str, batch: int, seed: int = 0) -> Feeds:
    if name in VARIED:
        return {key: x.numpy() for key, x in varied_networks.example_inputs(name, batch, "cpu", seed + 1).items()}
    return sample_inputs(name, batch, seed=seed)


def build(name: str, batches: list[int], precision: str = "fp16", **settings: Any) -> tensorkiln.Engine:
    """For every batch from the first to the last of `batches`, tuned above all for the middle one."""
    sizes = {"min": batches[0], "opt": batches[len(batches) // 2], "max": batches[-1]}
    if precision in EIGHT_BITS:  # Calibration holds every tensor of a batch, so it takes a small one.
        sizes["min"] = min(batches[0], CALIBRATION_BATCH)
        settings |= {"calibration": [feeds_of(name, sizes["min"], seed=1)], "calibrator": "minmax"}
    inputs = []
    for key, array in feeds_of(name, 1).items():
        shapes: dict[str, Any] = {bound: (size, *array.shape[1:]) for bound, size in sizes.items()}
        inputs.append(tensorkiln.Input(key, **shapes))
    path = varied_networks.model_path(name, batches[0]) if name in VARIED else model_path(name)
    return tensorkiln.build(path, device="cuda", inputs=inputs, precision=precision, **settings)


@functools.cache
def expected_ends(name: str, batch: int) -> NDArray[np.float32]:
    """The FP32 output for the first and the last sample: ONNX Runtime's, or for the larger networks PyTorch's."""
    if name in VARIED:
        return np.asarray(varied_networks.expected_output(name, batch)[[0, -1]].cpu().numpy())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    oracle = onnxruntime.InferenceSession(model_path(name), options, providers=["CPUExecutionProvider"])
    feeds = {key: array[[0, batch - 1]] for key, array in sample_inputs(name, batch).items()}
    return np.asarray(oracle.run(None, feeds)[0])


class BoundEngine:
    """A context whose inputs and output are on the GPU."""

    def __init__(self, engine: tensorkiln.Engine, name: str, batch: int) -> None:
        self.context, self._expected = engine.context(), expected_ends(name, batch)
        self._output = torch.full((batch, *self._expected.shape[1:]), torch.nan, device="cuda")
        for key, array in feeds_of(name, batch).items():
            self.context.bind(key, torch.from_numpy(array).cuda())
        self.context.bind(engine.outputs[0].name, self._output)

    def milliseconds(self) -> float:
        return median_of(self.context.timed_run)

    def error(self) -> float:
        """Of the output as the last run left it."""
        return relative_l2(self._output[[0, -1]].cpu().numpy(), self._expected)
