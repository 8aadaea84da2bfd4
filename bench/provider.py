"""The execution provider: what it adds to an engine's own time, and what it does for libraries that use ONNX Runtime.

python bench/provider.py overhead
python bench/provider.py overhead --device cuda --precision fp16 --batches 1 32
python bench/provider.py libraries
"""

import argparse
import time
from functools import partial
from typing import Any

from cpu import kiln_run, print_header, print_row, race, speed_up
from libraries import LIBRARIES
from models import model_path, sample_inputs

import tensorkiln
import tensorkiln.onnxruntime


def overhead_table(options: argparse.Namespace) -> None:
    print_header("Network", "Batch", "`Engine.run`, ms", "`InferenceSession.run`, ms", "Ratio")
    for name in options.names or ["resnet50", "minilm"]:
        for batch in options.batches:
            feeds = sample_inputs(name, batch)
            inputs = [tensorkiln.Input(key, opt=array.shape) for key, array in feeds.items()]
            settings: dict[str, Any] = {"device": options.device, "precision": options.precision, "inputs": inputs}
            engine = tensorkiln.build(model_path(name), **settings)
            providers = [(tensorkiln.onnxruntime.PROVIDER, settings)]
            session = tensorkiln.onnxruntime.InferenceSession(model_path(name), providers=providers)
            own, hosted = race([kiln_run(engine), partial(session.run, None)], [feeds], options.seconds)
            print_row(name, batch, f"{own.median:.3f}", f"{hosted.median:.3f}", speed_up(own, [hosted]))


def libraries_table(options: argparse.Namespace) -> None:
    print_header("Library", "Before, ms", "After, ms", "Speed-up", "Start before, s", "Start after, s")

    def start(name: str) -> tuple[Any, float]:
        began = time.perf_counter()
        job = LIBRARIES[name]()
        return lambda _: job(), time.perf_counter() - began

    names = options.names or list(LIBRARIES)
    for name in names:
        start(name)  # Imports and downloads.
    plain = [start(name) for name in names]
    tensorkiln.onnxruntime.patch(device=options.device, precision=options.precision)
    for name, (job, plain_start) in zip(names, plain, strict=True):
        patched, patched_start = start(name)
        before, after = race([job, patched], [{}], options.seconds)
        print_row(name, before, after, speed_up(after, [before]), plain_start, patched_start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tables = {"overhead": overhead_table, "libraries": libraries_table}
    parser.add_argument("table", choices=tables)
    parser.add_argument("names", nargs="*", metavar="NAME", help="networks or libraries (default: all)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision")
    parser.add_argument("--batches", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=10, help="to time each side for")
    options = parser.parse_args()
    tables[options.table](options)


if __name__ == "__main__":
    main()
