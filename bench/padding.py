"""What `padding_mask` saves on a batch of one long row and many short ones.

python bench/padding.py --threads 1 --cpu-time
"""

import argparse
import time

import numpy as np
from cpu import build_kiln, kiln_run, onnxruntime_run, print_header, print_row, race
from models import Feeds, model_path, relative_l2, sample_inputs

BATCH = 32


def padded(length: int, share: float) -> Feeds:
    """The first row is full, and the others are of one length, such that about `share` of the batch is padding."""
    feeds = sample_inputs("minilm", BATCH, length)
    feeds["attention_mask"][1:, round(length * (BATCH * (1 - share) - 1) / (BATCH - 1)) :] = 0
    return feeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 256])
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    path = model_path("minilm")
    peer = onnxruntime_run(path, options.threads)
    print_header("Length", "Padding", "ONNX Runtime, ms", "Without, ms", "With, ms", "Speed-up", "Error")
    for length in options.lengths:
        whole, skipping = (
            kiln_run(build_kiln(path, padded(length, 0), options.threads, padding_mask=mask))
            for mask in (None, "attention_mask")
        )
        for share in (0, 0.5, 0.87):
            feeds = padded(length, share)
            is_real = feeds["attention_mask"] == 1
            error = relative_l2(skipping(feeds)[is_real], peer(feeds)[is_real])
            times = race([peer, whole, skipping], [feeds], 1, clock)
            print_row(length, f"{np.mean(~is_real):.0%}", *times, times[1].median / times[2].median, f"{error:.0e}")


if __name__ == "__main__":
    main()
