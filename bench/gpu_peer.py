"""PyTorch as the GPU's peer: channels last, with inputs already in the network's type, under a CUDA graph."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import networks
import torch
import varied_networks
from gpu_measure import feeds_of, median_of
from models import MODELS, relative_l2
from numpy.typing import NDArray
from varied_networks import VARIED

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
        network: Any = (varied_networks if name in VARIED else networks).create(name).to("cuda", dtype)
        inputs = [torch.from_numpy(array).cuda() for array in feeds_of(name, batch).values()]
        self._inputs: list[Any] = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        if inputs[0].is_floating_point():
            if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(inputs[0].dim()):
                network.to(memory_format=layout)
                self._inputs[0] = self._inputs[0].to(memory_format=layout)
            with gpu:
                self._run(network)
        elif name in MODELS and MODELS[name].kind == "text":
            self._inputs[1] = None  # With no mask, PyTorch can use its fastest attention.
        self._forms = [network]
        if mode != "eager":
            options = {"freezing": True, "max_autotune": mode == "max-autotune"}
            self._forms.append(torch.compile(network, dynamic=False, options=options))
        for form in self._forms * 3:
            self._run(form)

    def _run(self, network: Any) -> None:
        with torch.no_grad():
            network(*self._inputs)
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()

    def error(self, expected_ends: NDArray[Any]) -> float:
        """Of eager mode's first and last sample."""
        with torch.no_grad():
            output = self._forms[0](*self._inputs)
        return relative_l2(output[[0, -1]].float().cpu().numpy(), expected_ends)

    def milliseconds(self) -> float:
        """The faster of eager and compiled. A form that cannot be captured as a graph is reported and left out."""
        times = []
        for form in reversed(self._forms):
            try:
                times.append(graph_milliseconds(functools.partial(self._run, form)))
            except RuntimeError as error:
                print(f"PyTorch could not capture {type(form).__name__}: {error}", file=sys.stderr)
        return min(times)
