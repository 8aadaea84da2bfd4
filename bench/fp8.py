"""FP8 accuracy on pretrained transformers. Prints docs/performance.md's table.

python bench/fp8.py CORPUS       # both models; exporting ViT needs PyTorch and transformers
python bench/fp8.py CORPUS vit

CORPUS holds imagenet_samples/. Every device rounds alike, so a CPU measures what a GPU gives.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from cpu import Run, kiln_run, onnxruntime_run, print_header, print_row
from int8 import answers, photos, sentence_batches, sentence_embeddings
from models import Feeds, model_path, relative_l2
from real_models import exported

import tensorkiln


def calibrated(path: Path, seen: list[Feeds], options: argparse.Namespace) -> tuple[str, Run]:
    """The engine's share of products in FP8, and its run."""
    engine = tensorkiln.build(
        path, precision="fp8", calibration=seen, device=options.device, threads=options.threads, strict_types=True
    )
    products = [layer.precision for layer in engine.layers if layer.op in ("Conv", "MatMul")]
    return f"{sum(each.startswith('fp8') for each in products)} of {len(products)}", kiln_run(engine)


def minilm_row(options: argparse.Namespace) -> None:
    path, batches = model_path("minilm"), sentence_batches(36)
    seen, unseen = batches[:12], batches[12:]
    expected = sentence_embeddings(onnxruntime_run(path, options.threads), unseen)
    share, run = calibrated(path, seen, options)
    cosines = (sentence_embeddings(run, unseen) * expected).sum(1)
    print_row("MiniLM", share, f"Mean cosine {cosines.mean():.4f}, lowest {cosines.min():.4f}")


def vit_row(options: argparse.Namespace) -> None:
    path = exported("vit", "torchscript", pretrained=True) or sys.exit("ViT could not be exported")
    pixels, labels = photos(options.corpus)
    batches = [{"pixel_values": image.transpose(2, 0, 1)[None].astype(np.float32) / 127.5 - 1} for image in pixels]
    scored = np.flatnonzero(np.arange(len(batches)) % 5)
    unseen = [batches[i] for i in scored]
    expected = answers(onnxruntime_run(path, options.threads), unseen)
    share, run = calibrated(path, batches[::5], options)
    own = answers(run, unseen)
    agreement = (own.argmax(1) == expected.argmax(1)).mean()
    top1 = " against ".join(f"{(scores.argmax(1) == labels[scored]).mean():.1%}" for scores in (own, expected))
    summary = f"Agrees on {agreement:.1%} of the photos; top-1 {top1}; relative L2 {relative_l2(own, expected):.3f}"
    print_row("ViT-B/16", share, summary)


def main() -> None:
    rows = {"minilm": minilm_row, "vit": vit_row}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("model", nargs="?", choices=rows)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print_header("Model", "Products in FP8", "Against FP32")
    for name in [options.model] if options.model else rows:
        rows[name](options)


if __name__ == "__main__":
    main()
