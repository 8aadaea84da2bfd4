"""`torch.compile` with Tensorkiln, beside eager PyTorch and Inductor. Prints docs/performance.md's table.

python bench/torch_compile.py [--device cuda --half] [resnet50 bert]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from tensorkiln._torch_backend import compile_graph

ROUNDS = 7
SETTLE_SECONDS = 0.06  # Each runtime's threads spin for a while after a run.


def resnet50(batch: int) -> tuple[Any, Any]:
    import torchvision

    model = torchvision.models.resnet50()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    model(torch.randn(2, 3, 224, 224))  # Gives BatchNorm its statistics.
    return model, torch.randn(batch, 3, 224, 224)


def bert(batch: int) -> tuple[Any, Any]:
    import transformers

    return transformers.BertModel(transformers.BertConfig(return_dict=False)), torch.randint(1000, 30000, (batch, 128))


NETWORKS = {"resnet50": resnet50, "bert": bert}


def milliseconds(run: Callable[[Any], Any], x: Any) -> float:
    repeats = 50 if x.is_cuda else 2
    time.sleep(SETTLE_SECONDS)
    run(x)[0].cpu()
    start = time.perf_counter()
    for _ in range(repeats):
        run(x)
    if x.is_cuda:
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / repeats


def compare(name: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model, x = NETWORKS[name](options.batch)
    dtype = torch.float16 if options.half else torch.float32
    model, x = model.eval().to(options.device, dtype), x.to(options.device, dtype if x.is_floating_point() else None)
    runs = {"eager": model, "tensorkiln": torch.compile(model, backend=compile_graph)}
    if not options.no_inductor:
        runs["inductor"] = torch.compile(model)
    expected, notes = model(x)[0].float(), {}
    for backend, run in runs.items():
        start = time.perf_counter()
        error = (run(x)[0].float() - expected).norm() / expected.norm()
        notes[backend] = f"{time.perf_counter() - start:.0f} | {error:.1e}"
    rounds = [{backend: milliseconds(run, x) for backend, run in runs.items()} for _ in range(ROUNDS)]
    for backend in runs:
        median = statistics.median(times[backend] for times in rounds)
        print(f"| {name} | {backend} | {median:.2f} | {notes[backend]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(NETWORKS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--half", action="store_true")
    parser.add_argument("--no-inductor", action="store_true")
    options = parser.parse_args()
    print("| Model | Back end | ms | First call, s | Error against eager |\n|---|---|--:|--:|--:|")
    with torch.no_grad():
        for name in options.names:
            compare(name, options)


if __name__ == "__main__":
    main()
