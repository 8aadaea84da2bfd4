"""INT8 accuracy beside ONNX Runtime's static quantiser. Prints docs/performance.md's tables.

python bench/int8.py CORPUS                  # every table
python bench/int8.py CORPUS resnet18 minilm  # some of them

CORPUS holds mnist/, imagenet_samples/ and onnx_winml/.
"""

import argparse
import functools
import gzip
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
from cpu import kiln_run, onnxruntime_run, print_header, print_row
from models import MODELS, Feeds, cache_folder, model_path, relative_l2, sample_inputs
from numpy.typing import NDArray
from PIL import Image

import tensorkiln

Array = NDArray[Any]
TABLES = ["lenet", "resnet50", "resnet18", "squeezenet", "minilm", "detector"]


def answers(run: Any, batches: list[Feeds]) -> Array:
    return np.concatenate([run(batch) for batch in batches])


def distance(actual: Array, expected: Array) -> str:
    return f"{relative_l2(actual, expected):.4f}"


def int8_share(engine: tensorkiln.Engine) -> str:
    products = [layer.precision for layer in engine.layers if layer.op in ("Conv", "MatMul")]
    return f"{products.count('int8')} of {len(products)}"


def method_of(engine: tensorkiln.Engine) -> str:
    return engine.precision_report.method if engine.precision_report else ""


def quantized_by_onnxruntime(path: Path, batches: list[Feeds], **options: Any) -> Path:
    """Its advice for x86: Q/DQ nodes, unsigned activations, weights by channel, and its default min-max ranges."""
    from onnxruntime import quantization

    result = cache_folder() / f"{path.stem}.calibrated.onnx"
    if not result.exists():
        stream = iter(batches)
        reader = type("Reader", (), {"get_next": lambda _: next(stream, None)})()
        with tempfile.TemporaryDirectory() as folder:
            prepared = Path(folder) / "prepared.onnx"
            model = onnx.load(path)
            if model.opset_import[0].version < 13:  # Older opsets have no scales by channel.
                model = onnx.version_converter.convert_version(model, 13)
                model.ir_version = max(model.ir_version, 7)
            quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
            options |= {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
            quantization.quantize_static(prepared, result, reader, **options)
    return result


def trained_lenet(digits: Array) -> Path:
    """The demo's network, trained on the corpus's 5,000 digits."""
    path = cache_folder() / "lenet5_mnist.onnx"
    if not path.exists():
        import torch

        sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "fashion_mnist"))
        from train import train

        images = torch.tensor(digits[:, :-1]).reshape(-1, 1, 28, 28)
        network = train(images, torch.tensor(digits[:, -1]), epochs=8)
        path.parent.mkdir(parents=True, exist_ok=True)
        axes = {"x": {0: "batch"}}
        torch.onnx.export(network, (images[:2].float(),), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return path


def lenet_table(options: argparse.Namespace) -> None:
    def read(name: str, header: int) -> Array:
        return np.frombuffer(gzip.decompress((options.corpus / "mnist" / name).read_bytes()), np.uint8, offset=header)

    digits = np.loadtxt(options.corpus / "mnist" / "mnist_5k.csv.gz", np.uint8, delimiter=",")
    path, labels = trained_lenet(digits), read("t10k-labels-idx1-ubyte.gz", 8)
    images = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28).astype(np.float32)
    batches = [{"x": images[first : first + 128]} for first in range(0, len(images), 128)]
    build = functools.partial(options.build, path, max_batch_size=128)
    runs = {
        "ONNX Runtime, FP32": onnxruntime_run(path, options.threads),
        "Reference back end": kiln_run(build(device="reference")),
        "FP32": kiln_run(build()),
        "FP16": kiln_run(build(precision="fp16", strict_types=True)),
        "INT8": kiln_run(build(precision="int8", calibration=[digits[::10, :-1].reshape(-1, 1, 28, 28)])),
    }
    print_header("LeNet-5", *runs)
    print_row("Accuracy", *(f"{(answers(run, batches).argmax(1) == labels).mean():.2%}" for run in runs.values()))


def photos(corpus: Path) -> tuple[Array, Array]:
    """The centre of each photo as uint8 RGB [N, 224, 224, 3], and the labels."""
    rows = [line.split("\t") for line in (corpus / "imagenet_samples" / "labels.tsv").read_text().splitlines()[1:]]
    crops = []
    for name, *_ in rows:
        image = Image.open(corpus / "imagenet_samples" / name).convert("RGB")
        left, top = (image.width - 224) // 2, (image.height - 224) // 2
        crops.append(np.asarray(image.crop((left, top, left + 224, top + 224))))
    return np.stack(crops), np.array([int(row[1]) for row in rows])


def float32_squeezenet(corpus: Path) -> Path:
    """ONNX Runtime's quantiser takes neither the file's FP16 nor its opset."""
    path = cache_folder() / "squeezenet.onnx"
    if not path.exists():
        model = onnx.load(corpus / "onnx_winml" / "SqueezeNet_fp16.onnx")
        graph = model.graph
        for weight in graph.initializer:
            if weight.data_type == onnx.TensorProto.FLOAT16:
                values = onnx.numpy_helper.to_array(weight).astype(np.float32)
                weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
        weights = {weight.name for weight in graph.initializer}
        inputs = [port for port in graph.input if port.name not in weights]
        del graph.input[:], graph.value_info[:]
        graph.input.extend(inputs)
        for port in (*graph.input, *graph.output):
            port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        model.ir_version = 7
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)
    return path


def classifier(name: str, corpus: Path) -> tuple[Path, list[Feeds], list[Feeds], Array]:
    """The model, every fifth photo to calibrate on, and the other 200 with their labels."""
    pixels, labels = photos(corpus)
    if name == "squeezenet":
        path, key, images = (
            float32_squeezenet(corpus),
            "data_0",
            pixels[..., ::-1] - np.array([104, 117, 123], np.float32),
        )
    else:
        mean, deviation = (
            255 * np.array([0.485, 0.456, 0.406], np.float32),
            255 * np.array([0.229, 0.224, 0.225], np.float32),
        )
        path, key, images = model_path(name), "x", (pixels - mean) / deviation
    batches = [{key: np.ascontiguousarray(image.transpose(2, 0, 1)[None])} for image in images]
    scored = np.arange(len(batches)) % 5 != 0
    return path, batches[::5], [batches[i] for i in np.flatnonzero(scored)], labels[scored]


def classifier_table(name: str, options: argparse.Namespace) -> None:
    path, seen, unseen, labels = classifier(name, options.corpus)
    start = time.process_time()
    engine = options.build(path, precision="int8", calibration=seen)
    seconds = time.process_time() - start
    runs = {
        "FP32": onnxruntime_run(path, options.threads),
        "Tensorkiln INT8": kiln_run(engine),
        "ONNX Runtime INT8": onnxruntime_run(quantized_by_onnxruntime(path, seen), options.threads),
    }
    scores = {title: answers(run, unseen).reshape(len(unseen), -1) for title, run in runs.items()}
    print_header(name, "Top-1", "Agrees with FP32", "Relative L2")
    for title, own in scores.items():
        right, same = (f"{(own.argmax(1) == other).mean():.1%}" for other in (labels, scores["FP32"].argmax(1)))
        print_row(title, right, same, distance(own, scores["FP32"]))
    print(f"\n{int8_share(engine)} products in INT8; {method_of(engine)}; calibrated and built in {seconds:.1f} CPU s")


def sentence_batches(count: int) -> list[Feeds]:
    """Batches of 8 sentences from Python's own help topics, which every machine has."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODELS["minilm"].hub, "tokenizer.json"))
    tokenizer.enable_padding()
    sentences = sorted(set(re.findall(r"[A-Z][a-z ,]{30,200}\.", " ".join(" ".join(topics.values()).split()))))
    random.Random(0).shuffle(sentences)
    batches = []
    for first in range(0, 8 * count, 8):
        texts = tokenizer.encode_batch(sentences[first : first + 8])
        tokens, mask = np.array([text.ids for text in texts]), np.array([text.attention_mask for text in texts])
        batches.append({"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)})
    return batches


def sentence_embeddings(run: Any, batches: list[Feeds]) -> Array:
    sums = answers(lambda batch: (run(batch) * batch["attention_mask"][..., None]).sum(1), batches)
    unit: Array = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return unit


def minilm_table(options: argparse.Namespace) -> None:
    path, batches = model_path("minilm"), sentence_batches(36)
    seen, unseen = batches[:12], batches[12:]
    engine = options.build(path, precision="int8", calibration=seen)
    expected = sentence_embeddings(onnxruntime_run(path, options.threads), unseen)
    # The same layers as ours: by default it would also round the masks and the residual stream.
    gentle = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
    peer_path = quantized_by_onnxruntime(path, seen, op_types_to_quantize=["MatMul"], extra_options=gentle)
    peer = onnxruntime_run(peer_path, options.threads)
    print_header("minilm", "Mean cosine to FP32", "Lowest")
    for title, run in (("Tensorkiln INT8", kiln_run(engine)), ("ONNX Runtime INT8", peer)):
        cosines = (sentence_embeddings(run, unseen) * expected).sum(1)
        print_row(title, f"{cosines.mean():.4f}", f"{cosines.min():.4f}")
    print(f"\n{int8_share(engine)} products in INT8; {method_of(engine)}")


def detector_table(options: argparse.Namespace) -> None:
    """The weights are random, and BatchNorm has the statistics of random frames, so those are its data."""
    path, batches = model_path("detector"), [sample_inputs("detector", seed=seed) for seed in range(1, 11)]
    seen, unseen = batches[:8], batches[8:]
    engine = options.build(path, precision="int8", calibration=seen)
    expected = answers(onnxruntime_run(path, options.threads), unseen)
    peer = onnxruntime_run(quantized_by_onnxruntime(path, seen), options.threads)
    print_header("detector", "Boxes, relative L2", "Scores, relative L2")
    half = kiln_run(options.build(path, precision="fp16", strict_types=True))
    for title, run in (("Tensorkiln FP16", half), ("Tensorkiln INT8", kiln_run(engine)), ("ONNX Runtime INT8", peer)):
        own = answers(run, unseen)
        print_row(title, distance(own[:, :4], expected[:, :4]), distance(own[:, 4:], expected[:, 4:]))
    print(f"\n{int8_share(engine)} products in INT8; {method_of(engine)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"unknown table {min(unknown)}")
    options.build = functools.partial(tensorkiln.build, device=options.device, threads=options.threads)
    others = {"lenet": lenet_table, "minilm": minilm_table, "detector": detector_table}
    for name in options.tables or TABLES:
        others.get(name, functools.partial(classifier_table, name))(options)


if __name__ == "__main__":
    main()
