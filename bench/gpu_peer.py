"""PyTorch as the GPU's peer: channels last, with inputs already in the network's type, under a CUDA graph."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import networks
import torch
from gpu_measure import median_of
from models import MODELS, sample_inputs

MODES = ("eager", "compile", "max-autotune")


def graph_milliseconds(run: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def timed_run() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return median_of(timed_run)


class Peer:
    def __init__(self, name: str, batch: int, precision: str, mode: str, gpu: AbstractContextManager[Any]) -> None:
        """Holds `gpu` while cuDNN times its algorithms."""
        dtype = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16}.get(precision, torch.float16)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.benchmark = True
        self._network: Any = networks.create(name).to("cuda", dtype)
        self._inputs: list[Any] = [torch.from_numpy(array).cuda() for array in sample_inputs(name, batch).values()]
        if MODELS[name].kind == "image":
            self._network.to(memory_format=torch.channels_last)
            self._inputs = [self._inputs[0].to(dtype, memory_format=torch.channels_last)]
            with gpu:
                self._run()
        elif MODELS[name].kind == "text":
            self._inputs[1] = None  # With no mask, PyTorch can use its fastest attention.
        if mode != "eager":
            options = {"freezing": True, "max_autotune": mode == "max-autotune"}
            self._network = torch.compile(self._network, dynamic=False, options=options)
        for _ in range(3):
            self._run()

    def _run(self) -> None:
        with torch.no_grad():
            self._network(*self._inputs)
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()

    def milliseconds(self) -> float:
        return graph_milliseconds(self._run)
