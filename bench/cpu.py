"""Tensorkiln on the CPU beside ONNX Runtime and OpenVINO, at equal threads. Prints docs/performance.md's tables.

python bench/cpu.py                      # latency of every network, INT8, load time and memory
python bench/cpu.py resnet50 --batches 1 --tables latency
python bench/cpu.py --avx2 --batches 1 --tables latency int8
python bench/cpu.py resnet50 minilm --tables scaling bf16
python bench/cpu.py --tables int8 recogniser --cpu-time   # on a busy machine; the recogniser is rapidocr's
"""

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from models import MODELS, Feeds, model_path, relative_l2, sample_inputs

Run = Callable[[Feeds], Any]  # Returns the first output.
Clock = Callable[[], float]

NETWORKS = [name for name in MODELS if not name.endswith("_random")]
LENET = Path(__file__).parent.parent / "examples" / "fashion_mnist" / "lenet5.onnx"
PEERS = ["ONNX Runtime", "OpenVINO"]
MIXED_LENGTHS = [7, 19, 33, 60, 101, 180]
# Every runtime's threads spin for a while after a run, and must not take a core from the next one's.
SETTLE_SECONDS = 0.06
# A shared machine's speed changes within a second, so turns are short and many.
TURN_SECONDS = 0.05
FEWEST_TURNS = 5


def build_kiln(path: Path, feeds: Feeds, threads: int, **settings: Any) -> Any:
    import tensorkiln

    inputs = [tensorkiln.Input(name, samples=[array]) for name, array in feeds.items()]
    return tensorkiln.build(path, device="cpu", threads=threads, inputs=inputs, timing_cache="", **settings)


def kiln_run(engine: Any) -> Run:
    return lambda feeds: next(iter(engine.run(feeds).values()))


def onnxruntime_run(path: Path, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)[0]


def openvino_run(path: Path, threads: int, fixed: Feeds | None, precision: str = "f32") -> Run:
    """With `fixed`, it compiles for those shapes alone, which is its quickest way."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if fixed:
        model.reshape({name: list(array.shape) for name, array in fixed.items()})
    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True)[0]


@dataclass
class Timing:
    """Milliseconds: the median of each turn."""

    turns: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.turns)


def take_turn(run: Run, feeds: list[Feeds], clock: Clock) -> float:
    time.sleep(SETTLE_SECONDS)
    taken: list[float] = []
    while sum(taken) < TURN_SECONDS:
        start = clock()
        for each in feeds:
            run(each)
        taken.append(clock() - start)
    # The first run finds its threads asleep and the caches full of another runtime's data.
    return 1000 * statistics.median(taken[1:] or taken)


def race(runs: list[Run], feeds: list[Feeds], seconds: float, clock: Clock = time.perf_counter) -> list[Timing]:
    """Each one's time for all of `feeds`. They take turns, so that a slow spell falls on all alike."""
    timings = [Timing([]) for _ in runs]
    deadline = time.perf_counter() + seconds * len(runs)
    while len(timings[0].turns) < FEWEST_TURNS or time.perf_counter() < deadline:
        for run, timing in zip(runs, timings, strict=True):
            timing.turns.append(take_turn(run, feeds, clock))
    return timings


def speed_up(ours: Timing, peers: list[Timing]) -> str:
    """The ratio of medians over the faster peer, and the quartiles of each round's own ratio."""
    peer = min(peers, key=lambda timing: timing.median)
    low, high = np.percentile(np.divide(peer.turns, ours.turns), [25, 75])
    return f"{peer.median / ours.median:.2f} ({low:.2f} to {high:.2f})"


def peer_names(options: argparse.Namespace) -> list[str]:
    """ONNX Runtime cannot be held to AVX2."""
    return PEERS[1:] if options.avx2 else PEERS


def peer_runs(options: argparse.Namespace, path: Path, fixed: Feeds | None) -> list[Run]:
    first = [] if options.avx2 else [onnxruntime_run(path, options.threads)]
    return [*first, openvino_run(path, options.threads, fixed)]


def relative_error(actual: Any, expected: Any) -> str:
    return f"{relative_l2(actual, expected):.0e}"


def print_row(*cells: object) -> None:
    def text(cell: object) -> str:
        cell = cell.median if isinstance(cell, Timing) else cell
        return f"{cell:.{0 if cell >= 100 else 1 if cell >= 10 else 2}f}" if isinstance(cell, float) else str(cell)

    print("| " + " | ".join(map(text, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" + "|--:" * (len(titles) - 1) + "|")


def cases(names: list[str], batches: list[int]) -> Iterator[tuple[str, str, int, list[Feeds]]]:
    for name in names:
        for batch in batches:
            yield name, name, batch, [sample_inputs(name, batch)]
        if name == "minilm":
            for batch in batches:
                yield name, "minilm, 6 lengths", batch, [sample_inputs(name, batch, n) for n in MIXED_LENGTHS]


def latency_table(options: argparse.Namespace) -> None:
    print_header(
        "Network", "Batch", *(f"{name}, ms" for name in ["Tensorkiln", *peer_names(options)]), "Speed-up", "Error"
    )
    for name, title, batch, feeds in cases(options.names, options.batches):
        path = model_path(name)
        runs = [
            kiln_run(build_kiln(path, feeds[-1], options.threads)),
            *peer_runs(options, path, feeds[0] if len(feeds) == 1 else None),
        ]
        actual, expected, *_ = ([run(each) for each in feeds][-1] for run in runs)
        ours, *peers = race(runs, feeds, options.seconds, options.clock)
        print_row(title, batch, ours, *peers, speed_up(ours, peers), relative_error(actual, expected))


def quantize(source: Path, target: Path, feeds: Feeds, form: str) -> None:
    from onnxruntime import quantization

    batches = iter([feeds])
    quantization.quantize_static(
        source,
        target,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        quant_format=quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def quantized_by_onnxruntime(name: str, feeds: Feeds) -> Path:
    """The model with Q/DQ nodes, which both peers run on integer kernels."""
    path = model_path(name).with_suffix(".qdq.onnx")
    if not path.exists():
        quantize(model_path(name), partial := path.with_suffix(".partial.onnx"), feeds, "QDQ")
        partial.rename(path)
    return path


def int8_table(options: argparse.Namespace) -> None:
    titles = ["Calibrated", "From the Q/DQ file", "Direct FP32", *peer_names(options)]
    print_header("INT8, batch 1", *(f"{title}, ms" for title in titles), "Over direct FP32", "Over the faster peer")
    for name in [name for name in ("resnet50", "resnet50_random", "mobilenet_v2") if name in options.names]:
        path, feeds = model_path(name), sample_inputs(name)
        quantized = quantized_by_onnxruntime(name, feeds)
        runs = [
            kiln_run(
                build_kiln(path, feeds, options.threads, precision="int8", calibration=[feeds], calibrator="minmax")
            ),
            kiln_run(build_kiln(quantized, feeds, options.threads)),
            kiln_run(build_kiln(path, feeds, options.threads, optimization_level=0)),
            *peer_runs(options, quantized, feeds),
        ]
        ours, from_file, direct, *peers = race(runs, [feeds], options.seconds, options.clock)
        print_row(name, ours, from_file, direct, *peers, f"{direct.median / ours.median:.2f}", speed_up(ours, peers))


def bf16_table(options: argparse.Namespace) -> None:
    """ONNX Runtime has no BF16 on x86. Both errors are against Tensorkiln's FP32."""
    print_header("BF16, batch 1", "Tensorkiln, ms", "OpenVINO, ms", "Speed-up", "Error", "OpenVINO's error")
    for name in options.names:
        path, feeds = model_path(name), sample_inputs(name)
        expected = kiln_run(build_kiln(path, feeds, options.threads, optimization_level=0))(feeds)
        runs = [
            kiln_run(build_kiln(path, feeds, options.threads, precision="bf16")),
            openvino_run(path, options.threads, feeds, "bf16"),
        ]
        errors = [relative_error(run(feeds), expected) for run in runs]
        ours, peer = race(runs, [feeds], options.seconds, options.clock)
        print_row(name, ours, peer, speed_up(ours, [peer]), *errors)


def recogniser_table(options: argparse.Namespace) -> None:
    """PP-OCR's text recogniser in QOperator form, which OpenVINO cannot read."""
    rapidocr = importlib.util.find_spec("rapidocr")
    if rapidocr is None or rapidocr.origin is None:
        sys.exit("The recogniser comes with rapidocr: pip install -r requirements/integrations.txt")
    source = next((Path(rapidocr.origin).parent / "models").glob("PP-OCR*_rec_*.onnx"))
    feeds = {"x": np.random.default_rng(0).uniform(-1, 1, (1, 3, 48, 320)).astype(np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        quantize(source, path := Path(folder) / source.name, feeds, "QOperator")
        runs = [kiln_run(build_kiln(path, feeds, options.threads)), onnxruntime_run(path, options.threads)]
    ours, peer = race(runs, [feeds], options.seconds, options.clock)
    print_header("QOperator, batch 1", "Tensorkiln, ms", "ONNX Runtime, ms", "Speed-up")
    print_row(source.stem, ours, peer, speed_up(ours, [peer]))


def scaling_table(options: argparse.Namespace) -> None:
    times = [f"{name}, ms" for name in ["Tensorkiln", *PEERS]]
    print_header("Network", "Threads", *times, "Speed-up", "Over one thread", "Error")
    for name in options.names:
        path, feeds, alone = model_path(name), sample_inputs(name), 0.0
        for threads in sorted({1, min(4, options.threads), options.threads}):
            runs = [kiln_run(build_kiln(path, feeds, threads)), onnxruntime_run(path, threads)]
            error = relative_error(*(run(feeds) for run in runs))
            ours, *peers = race([*runs, openvino_run(path, threads, feeds)], [feeds], options.seconds)
            alone = alone or ours.median
            print_row(name, threads, ours, *peers, speed_up(ours, peers), f"{alone / ours.median:.1f}", error)


def probe(runtime: str, path: Path, name: str, threads: int) -> None:
    """In a fresh process: the time from an imported library to a first answer, and how far its memory grew."""
    feeds = sample_inputs(name)
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    library = __import__(runtime)
    before, code_before, start = peak_mebibytes(), code_mebibytes(), time.perf_counter()
    if runtime == "tensorkiln":
        run = kiln_run(library.load(path, threads=threads))
    else:
        run = onnxruntime_run(path, threads) if runtime == "onnxruntime" else openvino_run(path, threads, feeds)
    run(feeds)
    taken = time.perf_counter() - start
    run(feeds)
    print(json.dumps([1000 * taken, peak_mebibytes() - before, code_mebibytes() - code_before]))


def peak_mebibytes() -> float:
    """Unlike getrusage, this does not count the parent process."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def code_mebibytes() -> float:
    """The resident pages of libraries that are never written, and so are shared by all processes."""
    maps = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(r" r-.p .*\.so.*\n(?:.*\n)*?Rss: +(\d+)", maps))) / 1024


def start_table(options: argparse.Namespace) -> None:
    def measure(runtime: str, path: Path, name: str) -> list[float]:
        command = [sys.executable, __file__, name, f"--threads={options.threads}", "--probe", runtime, str(path)]
        return [float(x) for x in np.median([json.loads(subprocess.check_output(command)) for _ in range(7)], axis=0)]

    print_header(
        "Network", "Runtime", "Load and first answer, ms", "Peak, MiB", "Of that, code, MiB", "Planned, MiB", "Build, s"
    )
    for name in [name for name in ("resnet50", "mobilenet_v2", "bert_base") if name in options.names]:
        for title, level in [("Tensorkiln", 3), ("Tensorkiln, no Winograd", 0)]:
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                engine = build_kiln(model_path(name), sample_inputs(name), options.threads, optimization_level=level)
                engine.save(path := Path(folder) / "model.kiln")
                built, use = time.perf_counter() - start, engine.memory_use
                planned = (use.weights + use.activations + use.workspace) / 2**20
                print_row(name, title, *measure("tensorkiln", path, name), planned, f"{built:.1f}")
            if not any("winograd" in layer.kernel for layer in engine.layers):
                break
        for peer in PEERS:
            print_row(name, peer, *measure(peer.lower().replace(" ", ""), model_path(name), name), "", "")


def overhead_table(options: argparse.Namespace) -> None:
    import tensorkiln

    engine = tensorkiln.build(LENET, device="cpu", threads=options.threads)
    (spec,) = engine.inputs
    feeds = {spec.name: np.ones([1, *map(int, spec.shape[1:])], spec.dtype)}
    runs = [kiln_run(engine), onnxruntime_run(LENET, options.threads), openvino_run(LENET, options.threads, feeds)]
    print_header("Through Python", "Tensorkiln, µs", *(f"{peer}, µs" for peer in PEERS))
    print_row("LeNet-5, batch 1", *(round(1000 * taken.median) for taken in race(runs, [feeds], options.seconds)))


def main() -> None:
    tables = {
        "latency": latency_table,
        "int8": int8_table,
        "bf16": bf16_table,
        "recogniser": recogniser_table,
        "start": start_table,
        "overhead": overhead_table,
        "scaling": scaling_table,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NETWORK", default=NETWORKS)
    parser.add_argument("--tables", nargs="+", choices=tables, default=["latency", "int8", "start", "overhead"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=3, help="for each runtime on each row")
    parser.add_argument(
        "--avx2", action="store_true", help="hold Tensorkiln and OpenVINO to AVX2, for latency and int8"
    )
    parser.add_argument(
        "--cpu-time", action="store_true", help="one thread, timed by the CPU time it gets: latency, int8, recogniser"
    )
    parser.add_argument("--probe", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.clock = time.process_time if options.cpu_time else time.perf_counter
    if options.cpu_time:
        options.threads = 1
    if options.avx2:
        os.environ.update(KILN_MAX_ISA="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
    if options.probe:
        return probe(options.probe[0], Path(options.probe[1]), options.names[0], options.threads)
    for table in options.tables:
        tables[table](options)


if __name__ == "__main__":
    main()
