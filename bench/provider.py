"""The execution provider: what it adds to an engine's own time, and what it does for libraries that use ONNX Runtime.

python bench/provider.py overhead
python bench/provider.py overhead --device cuda --precision fp16 --batches 1 32
python bench/provider.py libraries
"""

import argparse
from functools import partial
from typing import Any

from cpu import Run, kiln_run, print_header, print_row, race, speed_up
from libraries import LIBRARIES
from models import model_path, sample_inputs

import tensorkiln
import tensorkiln.onnxruntime


def overhead_table(options: argparse.Namespace) -> None:
    print_header("Network", "Batch", "`Engine.run`, ms", "Tensors", "`InferenceSession.run`, ms", "Ratio")
    for name in options.names or ["resnet50", "minilm"]:
        for batch in options.batches:
            feeds = sample_inputs(name, batch)
            inputs = [tensorkiln.Input(key, opt=array.shape) for key, array in feeds.items()]
            settings: dict[str, Any] = {"device": options.device, "precision": options.precision, "inputs": inputs}
            engine = tensorkiln.build(model_path(name), **settings)
            for tensors in ["cpu", "cuda"] if engine.device.startswith("cuda") else ["cpu"]:
                providers = [(tensorkiln.onnxruntime.PROVIDER, settings | {"tensors": tensors})]
                session = tensorkiln.onnxruntime.InferenceSession(model_path(name), providers=providers)
                own, hosted = race([kiln_run(engine), partial(session.run, None)], [feeds], options.seconds)
                print_row(name, batch, f"{own.median:.3f}", tensors, f"{hosted.median:.3f}", speed_up(own, [hosted]))


def libraries_table(options: argparse.Namespace) -> None:
    def start(name: str) -> Run:
        job = LIBRARIES[name]()
        job()  # Some make their sessions on first use.
        return lambda _: job()

    plain = {name: start(name) for name in options.names or LIBRARIES}
    tensorkiln.onnxruntime.patch(device=options.device, precision=options.precision)
    print_header("Library", "Before, ms", "After, ms", "Speed-up")
    for name, run in plain.items():
        before, after = race([run, start(name)], [{}], options.seconds)
        print_row(name, before, after, speed_up(after, [before]))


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
