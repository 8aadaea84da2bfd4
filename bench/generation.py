"""Text generation with SmolLM2-135M on the CPU, beside onnxruntime-genai and llama.cpp, at equal threads.

python bench/generation.py              # llama.cpp's commands must be on the PATH, compiled for this processor
python bench/generation.py --bits 4 --no-perplexity
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import language_models
import numpy as np
from cpu import SETTLE_SECONDS, print_header, print_row
from numpy.typing import NDArray

import tensorkiln

PROMPT, CONTEXT, NEW_TOKENS = 512, 128, 32
CHUNKS = 16
TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[:60_000]
SETTINGS: dict[int, dict[str, Any]] = {
    32: {},
    16: {"precision": "fp16"},
    8: {"weight_precision": "int8"},
    4: {"weight_precision": "int4"},
}
GGUF_KINDS = {32: "F32", 16: "F16", 8: "Q8_0", 4: "Q4_0"}
GENAI_KINDS = {32: "fp32", 4: "int4"}


def times_of(generate: Callable[[list[int]], Iterator[object]]) -> tuple[float, float]:
    """Milliseconds for the long prompt's first token, and for each token after the short one."""

    def steps(length: int, count: int) -> list[float]:
        tokens, stamps = generate(list(range(1000, 1000 + length))), [time.perf_counter()]
        for _ in zip(range(count), tokens, strict=False):
            stamps.append(time.perf_counter())
        return list(1000 * np.diff(stamps))

    return steps(PROMPT, 1)[0], statistics.mean(steps(CONTEXT, NEW_TOKENS + 1)[1:])


def text_chunks() -> NDArray[np.int64]:
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(str(language_models.snapshot() / "tokenizer.json")).encode(TEXT).ids
    return np.array(tokens[: CHUNKS * PROMPT]).reshape(CHUNKS, PROMPT)


def perplexity_of(logits_of: Callable[[NDArray[np.int64]], Any]) -> float:
    """As llama-perplexity defines it: over the second half of each chunk."""
    losses = []
    for chunk in text_chunks():
        logits, following = logits_of(chunk)[0, PROMPT // 2 : -1].astype(np.float64), chunk[PROMPT // 2 + 1 :]
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(following)), following])
    return float(np.exp(np.mean(losses)))


class Tensorkiln:
    def __init__(self, path: Path, threads: int, **settings: Any) -> None:
        self.engine = tensorkiln.build(path, device="cpu", threads=threads, **settings)
        self.size = len(self.engine.serialize())

    def times(self) -> tuple[float, float]:
        return times_of(lambda prompt: self.engine.generate(prompt, max_new_tokens=NEW_TOKENS + 1))

    def perplexity(self) -> float:
        def logits(chunk: NDArray[np.int64]) -> Any:
            feeds = {"input_ids": chunk, "attention_mask": np.ones_like(chunk), "position_ids": np.arange(len(chunk))}
            taken = {spec.name: feeds[spec.name][None] for spec in self.engine.inputs if spec.name in feeds}
            return self.engine.run(taken, state=self.engine.state())["logits"]

        return perplexity_of(logits)


class OnnxRuntime:
    def __init__(self, folder: Path, threads: int) -> None:
        import onnxruntime_genai

        self.genai, config = onnxruntime_genai, onnxruntime_genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = onnxruntime_genai.Model(config)
        self.size = sum(path.stat().st_size for path in folder.glob("model.onnx*"))

    def generator(self) -> Any:
        settings = self.genai.GeneratorParams(self.model)
        settings.set_search_options(max_length=2 * PROMPT, min_length=2 * PROMPT, do_sample=False)
        return self.genai.Generator(self.model, settings)

    def times(self) -> tuple[float, float]:
        def tokens(generator: Any, prompt: list[int]) -> Iterator[object]:
            generator.append_tokens(prompt)
            while True:
                yield generator.generate_next_token()

        return times_of(lambda prompt: tokens(self.generator(), prompt))

    def perplexity(self) -> float:
        def logits(chunk: NDArray[np.int64]) -> Any:
            generator = self.generator()
            generator.append_tokens(chunk)
            return generator.get_output("logits")

        return perplexity_of(logits)


class LlamaCpp:
    def __init__(self, path: Path, threads: int) -> None:
        self.arguments, self.size = ["-m", str(path), "-t", str(threads)], path.stat().st_size

    def output_of(self, command: str, *arguments: object) -> Any:
        return subprocess.run(
            [command, *self.arguments, *map(str, arguments)], capture_output=True, check=True, text=True
        )

    def times(self) -> tuple[float, float]:
        def milliseconds(*arguments: object) -> float:
            return (
                float(json.loads(self.output_of("llama-bench", "-r", 1, "-o", "json", *arguments).stdout)[0]["avg_ns"])
                / 1e6
            )

        return milliseconds("-p", PROMPT, "-n", 0), milliseconds("-p", 0, "-n", NEW_TOKENS, "-d", CONTEXT) / NEW_TOKENS

    def perplexity(self) -> float:
        with tempfile.NamedTemporaryFile("w") as file:
            print(TEXT, file=file, flush=True)
            done = self.output_of("llama-perplexity", "-f", file.name, "-c", PROMPT, "--chunks", CHUNKS, "--no-escape")
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])


def runtimes(bits: int, threads: int) -> dict[str, Tensorkiln | OnnxRuntime | LlamaCpp]:
    found: dict[str, Tensorkiln | OnnxRuntime | LlamaCpp] = {
        "Tensorkiln": Tensorkiln(language_models.float_file(), threads, **SETTINGS[bits]),
        "llama.cpp": LlamaCpp(language_models.gguf_file(GGUF_KINDS[bits]), threads),
    }
    if bits in GENAI_KINDS:
        folder = language_models.genai_folder(GENAI_KINDS[bits])
        found["onnxruntime-genai"] = OnnxRuntime(folder, threads)
        if bits == 4:
            found["Tensorkiln, from onnxruntime-genai's file"] = Tensorkiln(folder / "model.onnx", threads)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bits", type=int, nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--no-perplexity", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print_header("Bits", "Runtime", "File, MB", f"Prompt of {PROMPT}, ms", "A token, ms", "Perplexity")
    for bits in options.bits:
        racing = runtimes(bits, options.threads)
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in racing}
        for _ in range(options.rounds):
            for name, runtime in racing.items():
                time.sleep(SETTLE_SECONDS)
                times[name].append(runtime.times())
        for name, runtime in racing.items():
            perplexity = "" if options.no_perplexity else f"{runtime.perplexity():.2f}"
            print_row(bits, name, runtime.size / 1e6, *np.median(times[name], axis=0), perplexity)


if __name__ == "__main__":
    main()
