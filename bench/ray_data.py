"""What Ray Data adds to a plain loop over the same batches, on one worker with one thread.

python bench/ray_data.py [--model resnet18] [--batches 40]
"""

import argparse
import time
from typing import Any

import numpy as np
from local_ray import local_ray
from models import model_path, sample_inputs

import tensorkiln

BATCH = 8


def compare(ray: Any, name: str, batches: int) -> None:
    from tensorkiln.ray import Predictor

    class Stamped(Predictor):
        """Notes when each batch ends, and how much of its time the engine took."""

        def __call__(self, batch: Any) -> Any:
            start = time.time()
            return super().__call__(batch) | {"start": np.full(BATCH, start), "end": np.full(BATCH, time.time())}

    feeds = sample_inputs(name, BATCH)
    inputs = [tensorkiln.Input(key, samples=[array]) for key, array in feeds.items()]
    engine = tensorkiln.build(model_path(name), device="cpu", threads=1, inputs=inputs)
    data = ray.data.range(batches * BATCH, override_num_blocks=batches).map_batches(lambda _: feeds, batch_size=BATCH)
    data = data.materialize()

    engine.run(feeds)
    start = time.time()
    for _ in range(batches):
        engine.run(feeds)
    plain = (time.time() - start) / batches

    start, pool = time.time(), ray.data.ActorPoolStrategy(size=1)
    rows = data.map_batches(
        Stamped, fn_constructor_args=[engine], batch_size=BATCH, num_cpus=1, compute=pool
    ).take_all()
    first, last = min(row["start"] for row in rows), max(row["end"] for row in rows)
    steady = (last - first) / batches
    print("| Model | Plain loop, ms a batch | Ray Data, ms a batch | Overhead | Start-up, s |\n|---|--:|--:|--:|--:|")
    print(f"| {name} | {1000 * plain:.1f} | {1000 * steady:.1f} | {steady / plain - 1:.0%} | {first - start:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--batches", type=int, default=40)
    options = parser.parse_args()
    with local_ray(cpus=2) as ray:
        compare(ray, options.model, options.batches)


if __name__ == "__main__":
    main()
