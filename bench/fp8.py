"""FP8 accuracy on pretrained transformers, beside INT8's. Prints docs/performance.md's table.

python bench/fp8.py CORPUS       # both models; exporting ViT needs PyTorch and transformers
python bench/fp8.py CORPUS vit

CORPUS holds imagenet_samples/. Every device rounds alike, so a CPU measures what a GPU gives.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from cpu import kiln_run, onnxruntime_run, print_header, print_row
from int8 import answers, distance, photos, sentence_batches, sentence_embeddings
from models import Feeds, model_path
from real_models import exported

import tensorkiln


def calibrated(path: Path, seen: list[Feeds], options: argparse.Namespace) -> Iterator[tuple[list[str], Any]]:
    """For each precision, its name and its share of the products, and the engine's run."""
    for precision in options.precisions:
        settings = {"device": options.device, "threads": options.threads, "strict_types": True}
        engine = tensorkiln.build(path, precision=precision, calibration=seen, **settings)
        products = [layer.precision for layer in engine.layers if layer.op in ("Conv", "MatMul")]
        share = f"{sum(each.startswith(precision) for each in products)} of {len(products)}"
        yield [precision.upper(), share], kiln_run(engine)


def minilm_table(options: argparse.Namespace) -> None:
    path, batches = model_path("minilm"), sentence_batches(36)
    seen, unseen = batches[:12], batches[12:]
    expected = sentence_embeddings(onnxruntime_run(path, options.threads), unseen)
    print_header("MiniLM", "Products", "Mean cosine to FP32", "Lowest")
    for cells, run in calibrated(path, seen, options):
        cosines = (sentence_embeddings(run, unseen) * expected).sum(1)
        print_row(*cells, f"{cosines.mean():.4f}", f"{cosines.min():.4f}")


def vit_table(options: argparse.Namespace) -> None:
    path = exported("vit", "torchscript", pretrained=True) or sys.exit("ViT could not be exported")
    pixels, labels = photos(options.corpus)
    batches = [{"pixel_values": image.transpose(2, 0, 1)[None].astype(np.float32) / 127.5 - 1} for image in pixels]
    scored = np.flatnonzero(np.arange(len(batches)) % 5)
    unseen = [batches[i] for i in scored]
    expected = answers(onnxruntime_run(path, options.threads), unseen)
    print_header("ViT-B/16", "Products", "Top-1", "Agrees with FP32", "Relative L2")
    print_row("FP32", "", f"{(expected.argmax(1) == labels[scored]).mean():.1%}", "", "")
    for cells, run in calibrated(path, batches[::5], options):
        own = answers(run, unseen)
        right, same = (f"{(own.argmax(1) == other).mean():.1%}" for other in (labels[scored], expected.argmax(1)))
        print_row(*cells, right, same, distance(own, expected))


def main() -> None:
    tables = {"minilm": minilm_table, "vit": vit_table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("table", nargs="?", choices=tables)
    parser.add_argument("--precisions", nargs="+", default=["fp8", "int8"], choices=["fp8", "int8"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    for name in [options.table] if options.table else tables:
        tables[name](options)


if __name__ == "__main__":
    main()
