"""Decoders and recurrent layers on a GPU in FP16, with random weights, beside PyTorch under a CUDA graph.

python bench/gpu_generation.py
python bench/gpu_generation.py llama lstm --no-peer --profile

Every case is prepared in a process of its own. They then take turns on the GPU.
"""

import argparse
import collections
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from gpu_measure import median_of
from gpu_peer import graph_milliseconds
from models import relative_l2

import tensorkiln

NEW_TOKENS = 64
CONTEXTS = {"llama": (128, 4096), "whisper": (4,)}
BATCHES = (1, 16)
# The shapes of Llama-3.2-1B and of whisper-small.
LLAMA = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
WHISPER = {"d_model": 768, "encoder_layers": 12, "decoder_layers": 12, "encoder_ffn_dim": 3072, "decoder_ffn_dim": 3072}
WHISPER |= {"encoder_attention_heads": 12, "decoder_attention_heads": 12}

# By label, what measures a case once the GPU is quiet.
Timers = dict[str, Callable[[], str]]
Build = Callable[..., tensorkiln.Engine]


def language_model(name: str) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        if name == "llama":
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).half().eval()
        return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**WHISPER)).half().eval()


def print_profile(engine: tensorkiln.Engine, length: int, inputs: dict[str, Any]) -> None:
    """Of one token, by kernel. Each is timed alone, so none overlaps the next."""
    state = engine.state()
    next(engine.generate([7] * length, max_new_tokens=1, inputs=inputs, state=state))
    feeds = {"input_ids": [[7]], "attention_mask": [[1] * (length + 1)], "position_ids": [[length]]}
    context = engine.context(state=state)
    for name, array in (feeds | {name: array[..., :0] for name, array in inputs.items()}).items():
        context.bind(name, np.array(array))
    times = collections.defaultdict(list)
    for layer, milliseconds in zip(engine.layers, context.profile(), strict=True):
        times[layer.op, layer.kernel].append(1000 * milliseconds)
    for (op, kernel), each in times.items():
        print(f"{op:12}{kernel:40}{len(each):4} x {statistics.mean(each):6.1f} us")


def our_decoder(name: str, build: Build, profile: bool, **settings: Any) -> Timers:
    model = language_model(name)
    inputs = {"input_features": np.zeros((1, 80, 3000), np.float16)} if name == "whisper" else {}
    given = {key: torch.from_numpy(array).cuda() for key, array in inputs.items()}
    given["decoder_input_ids" if inputs else "input_ids"] = torch.arange(1000, 1005, device="cuda")[None]
    expected = model(**given).logits[0, -1].float().cpu().numpy()
    engine = build(model.cpu(), **settings)

    def error() -> float:
        """Of the logits of the fifth token, after four that are in the cache."""
        state = engine.state()
        next(engine.generate(range(1000, 1004), max_new_tokens=1, inputs=inputs, state=state))
        feeds = {
            "input_ids": np.array([[1004]]),
            "attention_mask": np.ones((1, 5), int),
            "position_ids": np.array([[4]]),
        }
        feeds |= {key: array[..., :0] for key, array in inputs.items()}
        return relative_l2(engine.run(feeds, state=state)["logits"][0, -1], expected)

    def measure(length: int) -> str:
        for _ in range(2):
            state = engine.state(max_length=length + NEW_TOKENS)
            tokens = engine.generate([7] * length, max_new_tokens=NEW_TOKENS, inputs=inputs, state=state)
            stamps = [time.perf_counter() for _ in tokens]
        if profile:
            print_profile(engine, length, inputs)
        return f"{1000 * np.median(np.diff(stamps)):.3f} ms a token, error {error():.1e}"

    return {f"{length} tokens": partial(measure, length) for length in CONTEXTS[name]}


def peer_decoder(name: str) -> Timers:
    """torch.compile, with a static cache."""
    model = language_model(name)
    timers: Timers = {}
    for length in CONTEXTS[name]:
        cache, given = transformers.StaticCache(model.config, max_cache_len=length + 128), {}
        if name == "whisper":
            cache = transformers.EncoderDecoderCache(cache, transformers.StaticCache(model.config, max_cache_len=1500))
            given = {"encoder_outputs": (torch.zeros(1, 1500, WHISPER["d_model"], device="cuda").half(),)}

        def step(tokens: Any, cache: Any = cache, given: Any = given) -> Any:
            named = {"decoder_input_ids" if given else "input_ids": tokens}
            return model(**named, **given, past_key_values=cache, use_cache=True).logits[:, -1].argmax(-1)

        step(torch.full((1, length), 7, device="cuda"))
        run = partial(torch.compile(step, dynamic=False), torch.full((1, 1), 7, device="cuda"))
        for _ in range(3):
            run()
        timers[f"{length} tokens"] = partial(lambda run: f"{graph_milliseconds(run):.3f} ms a token", run)
    return timers


def recurrent_case(name: str, batch: int) -> tuple[Any, Any]:
    torch.manual_seed(0)
    kind = torch.nn.LSTM if name == "lstm" else torch.nn.GRU
    return kind(256, 512, num_layers=2, bidirectional=True, batch_first=True).eval(), torch.randn(batch, 200, 256)


def our_recurrence(name: str, build: Build) -> Timers:
    def prepare(batch: int) -> Callable[[], str]:
        network, x = recurrent_case(name, batch)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            torch.onnx.export(network, (x,), path, dynamo=False, input_names=["x"], output_names=["y"])
            context = build(path, precision="fp16", outputs=["y"]).context()
        expected = network(x)[0]
        context.bind("x", x.cuda())
        context.bind("y", y := torch.empty(expected.shape, device="cuda"))
        return lambda: (
            f"{median_of(context.timed_run):.3f} ms, error {relative_l2(y.cpu().numpy(), expected.numpy()):.1e}"
        )

    return {f"batch {batch}": prepare(batch) for batch in BATCHES}


def peer_recurrence(name: str) -> Timers:
    """cuDNN."""

    def prepare(batch: int) -> Callable[[], str]:
        network, x = (part.cuda().half() for part in recurrent_case(name, batch))
        network(x)
        return lambda: f"{graph_milliseconds(lambda: network(x)):.3f} ms"

    return {f"batch {batch}": prepare(batch) for batch in BATCHES}


def prepare_case(name: str, side: str, gpu: Any, options: argparse.Namespace) -> Timers:
    def build(model: Any, **settings: Any) -> tensorkiln.Engine:
        with ExitStack() as held:
            steps = set()

            def hold_gpu_for_tuning(step: str, _: float) -> None:
                if step == "planning" and step not in steps:
                    held.enter_context(gpu)
                steps.add(step)

            return tensorkiln.build(model, device="cuda", progress=hold_gpu_for_tuning, **settings)

    if name not in CONTEXTS:
        return peer_recurrence(name) if side == "PyTorch" else our_recurrence(name, build)
    if side == "PyTorch":
        return peer_decoder(name)
    return our_decoder(name, build, options.profile, weight_precision="int4" if "int4" in side else None)


def work(name: str, side: str, gpu: Any, all_prepared: Any, options: argparse.Namespace) -> None:
    with torch.no_grad():
        try:
            timers = prepare_case(name, side, gpu, options)
        finally:
            all_prepared.wait()
        with gpu:
            for label, timer in timers.items():
                print(f"{name}, {label}, {side}: {timer()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["llama", "whisper", "lstm", "gru"])
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    sides = ["Tensorkiln"] + ["PyTorch"] * (not options.no_peer)
    cases = [(name, side) for name in options.names for side in sides + ["Tensorkiln, int4"] * (name == "llama")]
    context = multiprocessing.get_context("spawn")
    shared = context.Lock(), context.Barrier(len(cases)), options
    workers = [context.Process(target=work, args=(*case, *shared)) for case in cases]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        raise SystemExit("A case failed.")


if __name__ == "__main__":
    main()
