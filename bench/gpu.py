"""GPU latency of the benchmark networks, each engine checked against ONNX Runtime or PyTorch in FP32.

python bench/gpu.py resnet50_random:1,8,128 bert_base:1,32 resnet50_random:1:int8 --peer compile

With no cases, it measures the first GPU table in docs/performance.md, and with --varied that of other kinds.
A figure is the median device time of single runs, each a CUDA graph, with the inputs already on the GPU. Every case
has a process of its own. A group of them compiles at once, and they then take turns alone on the GPU to tune and to be
timed.
"""

import argparse
import json
import logging
import multiprocessing
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Lock

import torch
from gpu_measure import EIGHT_BITS, LIMITS, BoundEngine, build, expected_ends, print_timeline
from gpu_peer import MODES, Peer
from models import MODELS
from varied_networks import VARIED, model_path

TURN_SECONDS = 200
TABLE = ["resnet50_random:1,8,128", "resnet50_random:1,128,512,2048:int8", "mobilenet_v2:1"] + [
    f"{name}:1,32"
    for name in ("bert_base", "vit_b16", "efficientnet_b0", "convnext_tiny", "resnext50", "densenet121", "unet")
]


@dataclass
class Case:
    model: str
    batch: int
    precision: str


@dataclass
class Result(Case):
    milliseconds: float
    error: float
    layers: int
    peer_milliseconds: float | None = None
    peer_error: float | None = None

    def __str__(self) -> str:
        line = f"{self.model:16} batch {self.batch:<5}{self.precision} {self.milliseconds:7.3f} ms"
        line += f"  error {self.error:.1e}  {self.layers:3} layers"
        if peer := self.peer_milliseconds:
            line += f"  PyTorch {peer:.3f} ms ({peer / self.milliseconds:.2f}x)  its error {self.peer_error:.1e}"
        return line


def cases_of(text: str) -> list[Case]:
    name, batches, precision = (*text.split(":"), "", "")[:3]
    names = [*MODELS, *VARIED]
    if name not in names or (precision or "fp16") not in LIMITS:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(names)}, and from {', '.join(LIMITS)}")
    return [Case(name, int(batch), precision or "fp16") for batch in (batches or "1").split(",")]


@contextmanager
def excusing_peer(seconds: float) -> Iterator[None]:
    """A peer that fails, or takes longer than this, is reported and costs only its own figure."""

    def give_up(*_: object) -> None:
        raise TimeoutError(f"PyTorch took over {seconds} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except Exception:
        traceback.print_exc()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_case(case: Case, arguments: argparse.Namespace, parent: Connection, gpu: Lock) -> None:
    torch.set_num_threads(2)
    started = time.monotonic()
    if case.model in VARIED:  # Its export takes as long as its oracle and its peer, so they overlap.
        threading.Thread(target=model_path, args=(case.model, case.batch)).start()
    expected_ends(case.model, case.batch)
    peer = None
    if arguments.peer and case.precision not in EIGHT_BITS:
        with excusing_peer(arguments.patience):
            peer = Peer(case.model, case.batch, case.precision, arguments.peer, gpu)
    has_turn = False

    def wait_for_turn(step: str = "timing kernels", _fraction: float = 0) -> None:
        nonlocal has_turn
        if step == "timing kernels" and not has_turn:
            print(f"{case.model}:{case.batch} is ready after {time.monotonic() - started:.0f} s", file=sys.stderr)
            parent.send("ready")
            has_turn = parent.recv()

    engine = build(case.model, [case.batch], case.precision, optimization_level=arguments.level, progress=wait_for_turn)
    wait_for_turn()
    bound = BoundEngine(engine, case.model, case.batch)
    result = Result(case.model, case.batch, case.precision, bound.milliseconds(), bound.error(), len(engine.layers))
    if arguments.profile:
        print_timeline(engine, bound.context)
    if peer:
        with excusing_peer(TURN_SECONDS / 2):
            result.peer_error = peer.error(expected_ends(case.model, case.batch))
            result.peer_milliseconds = peer.milliseconds()
    parent.send(result)


def receive(child: Connection, seconds: float) -> object:
    """None from a child that has died or hangs."""
    try:
        return child.recv() if child.poll(seconds) else None
    except EOFError:
        return None


def run_cases(cases: list[Case], arguments: argparse.Namespace) -> Iterator[tuple[Case, object]]:
    forks = multiprocessing.get_context("fork")
    gpu, workers = forks.Lock(), []
    for case in cases:
        ours, theirs = forks.Pipe()
        process = forks.Process(target=run_case, args=(case, arguments, theirs, gpu))
        process.start()
        theirs.close()
        workers.append((case, process, ours))
    deadline = time.monotonic() + arguments.patience + TURN_SECONDS
    ready = [receive(child, max(deadline - time.monotonic(), 0)) for _, _, child in workers]
    for (_, process, _), is_ready in zip(workers, ready, strict=True):
        if not is_ready:
            process.kill()
    for (case, process, child), is_ready in zip(workers, ready, strict=True):
        if is_ready:
            child.send(True)
        yield case, is_ready and receive(child, TURN_SECONDS)
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=cases_of, metavar="MODEL[:BATCH,...[:PRECISION]]")
    parser.add_argument("--level", type=int, default=3, help="the optimization level")
    parser.add_argument("--peer", choices=MODES, help="time PyTorch too: the faster of eager and this")
    parser.add_argument("--varied", action="store_true", help="with no cases, take those of varied_networks.py")
    parser.add_argument("--patience", type=float, default=1800, help="seconds for a group to export and compile")
    parser.add_argument("--jobs", type=int, default=11, help="cases in a group; each holds PyTorch and its model")
    parser.add_argument("--profile", action="store_true", help="print each kernel's time, and the tuner's timings")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    arguments = parser.parse_args()
    if arguments.profile:
        logging.basicConfig(format="%(relativeCreated)6d ms %(process)d: %(message)s")
        logging.getLogger("tensorkiln").setLevel(logging.DEBUG)
    table = [f"{name}:{network.batch}" for name, network in VARIED.items()] if arguments.varied else TABLE
    cases = [case for some in arguments.cases or map(cases_of, table) for case in some]
    groups = (cases[first : first + arguments.jobs] for first in range(0, len(cases), arguments.jobs))
    failed = []
    for case, result in (outcome for group in groups for outcome in run_cases(group, arguments)):
        if isinstance(result, Result):
            print(json.dumps(asdict(result)) if arguments.json else result, flush=True)
        if not (isinstance(result, Result) and result.error < LIMITS[case.precision]):
            failed.append(f"{case.model}:{case.batch}:{case.precision}")
    if failed:
        raise SystemExit(f"no result, or too large an error: {' '.join(failed)}")


if __name__ == "__main__":
    main()
