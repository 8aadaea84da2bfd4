"""Shows that memory stays flat over many runs at many shapes, many texts, and many cycles of build, load and free.

python bench/soak.py [--device cuda] [--runs N] [--shapes N] [--texts N] [--cycles N]

Exits with 1 if anything grows after the first fifth of any part, or if an answer is wrong. GPU memory is the whole
device's, so let nothing else use it.
"""

import argparse
import ctypes
import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

import tensorkiln

MIB = 1 << 20
STAGES = 5
WIDTH, LONGEST, WORDS = 32, 40, 50
# The heap is counted exactly, but holds a changing set of bound shapes. The others move by whole pages and blocks.
ALLOWED_GROWTH = {"resident MiB": 4.0, "heap MiB": 0.25, "GPU MiB": 4.0, "files": 0.0, "threads": 0.0}

FIRST, SECOND = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH), np.float32) / 6
TABLE = np.random.default_rng(1).standard_normal((WORDS, WIDTH), np.float32)


def make_model() -> bytes:
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]> block (float[n, s, {WIDTH}] x) => (float[n, s, {WIDTH}] y) {{
            a = MatMul(x, first)  b = Relu(a)  c = MatMul(b, second)  d = Add(c, x)  y = Softmax(d)
        }}"""
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (FIRST, SECOND), ("first", "second")))
    return bytes(model.SerializeToString())


def check_answer(engine: tensorkiln.Engine, x: NDArray[np.float32]) -> None:
    powers = np.exp(np.maximum(x @ FIRST, 0) @ SECOND + x)
    np.testing.assert_allclose(engine.run([x])["y"], powers / powers.sum(-1, keepdims=True), atol=1e-5)


def make_decoder() -> bytes:
    """One layer of attention, with a cache that grows and a state that does not."""
    past, present = (f"float[n, 1, {length}, {WIDTH}]" for length in ("past", "total"))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 23]>
        decoder (int64[n, s] input_ids, {past} past_key, {past} past_value, float[n, 1, {WIDTH}] past_sum)
            => (float[n, s, {WORDS}] logits, {present} present_key, {present} present_value,
                float[n, 1, {WIDTH}] present_sum) {{
            axis = Constant<value_ints = [1]>()  time = Constant<value_int = 1>()
            x = Gather(table, input_ids)  k = MatMul(x, first)  v = MatMul(x, second)
            mixed, present_key, present_value = Attention<q_num_heads = 1, kv_num_heads = 1, is_causal = 1>(
                x, k, v, "", past_key, past_value)
            added = ReduceSum(v, axis)  present_sum = Add(past_sum, added)
            running = CumSum(v, time)  sums = Add(past_sum, running)  waves = Sin(sums)  y = Add(mixed, waves)
            logits = MatMul(y, head)
        }}"""
    )
    weights = {"table": TABLE, "first": FIRST, "second": SECOND, "head": TABLE.T}
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    return bytes(model.SerializeToString())


def check_greedy(text: list[int], made: int) -> None:
    """Each of the last `made` tokens is the likeliest after those before it, but for rounding."""
    x = TABLE[text[:-1]].astype(np.float64)
    powers, values = np.tril(np.exp(x @ (x @ FIRST).T / np.sqrt(WIDTH))), x @ SECOND
    logits = ((powers @ values / powers.sum(-1, keepdims=True) + np.sin(values.cumsum(0))) @ TABLE.T)[-made:]
    np.testing.assert_allclose(logits[np.arange(made), text[-made:]], logits.max(-1), atol=1e-2)


class HeapCounts(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_bytes() -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapCounts
    counts = mallinfo2().counts
    return int(counts[4] + counts[7])  # In use: in mappings of their own, and in the arenas.


def gpu_bytes(ordinal: int) -> int:
    """What every process together uses on the GPU."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if (
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    ):
        sys.exit("The driver does not say how much GPU memory is in use.")
    return total.value - free.value


def usage(device: str) -> dict[str, float]:
    gc.collect()
    used = {
        "resident MiB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB,
        "heap MiB": heap_bytes() / MIB,
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }
    if device.startswith("cuda"):
        used["GPU MiB"] = gpu_bytes(int(device.partition(":")[2] or 0)) / MIB
    return used


def stays_flat(title: str, count: int, step: Callable[[], object], device: str) -> bool:
    rows, start = list[dict[str, float]](), time.perf_counter()
    for stage in range(1, STAGES + 1):
        for _ in range(count // STAGES):
            step()
        rows.append(usage(device))
        if stage == 1:
            print(f"| {title} | seconds | {' | '.join(rows[0])} |")
        figures = " | ".join(f"{round(value, 2):g}" for value in rows[-1].values())
        print(f"| {count // STAGES * stage:,} | {time.perf_counter() - start:.0f} | {figures} |", flush=True)
    grown = [name for name in rows[0] if rows[-1][name] - rows[0][name] > ALLOWED_GROWTH[name]]
    print(f"Grew: {', '.join(grown)}\n" if grown else "Flat.\n")
    return not grown


def soak_runs(device: str, runs: int, shapes: int) -> bool:
    engine, random = tensorkiln.build(make_model(), device=device), np.random.default_rng(1)
    sizes = [(1 + i // LONGEST, 1 + i % LONGEST, WIDTH) for i in range(shapes)]
    elements = random.standard_normal((sizes[-1][0] * LONGEST, WIDTH), np.float32)
    inputs = [elements[: n * s].reshape(n, s, width) for n, s, width in sizes]
    flat = stays_flat("runs", runs, lambda: engine.run([inputs[random.integers(shapes)]]), device)
    for x in inputs:
        check_answer(engine, x)
    return flat


def soak_texts(device: str, texts: int) -> bool:
    engine, random = tensorkiln.build(make_decoder(), device=device), np.random.default_rng(3)
    reused = engine.state(max_length=400)

    def converse() -> None:
        """Two turns, the second from a copy; then a batch that is left unfinished. Some caches have to grow."""
        reused.reset()
        state = reused if random.random() < 0.5 else engine.state()
        length = 250 if random.random() < 0.1 else int(random.integers(1, LONGEST))
        text = random.integers(WORDS, size=length).tolist()
        for _ in range(2):
            text += engine.generate(text[state.length :], max_new_tokens=8, state=state)
            check_greedy(text, 8)
            state = state.copy()
        next(engine.generate([text[:3], text[:5]], max_new_tokens=8, temperature=1.0, top_k=5))

    return stays_flat("texts", texts, converse, device)


def soak_cycles(device: str, cycles: int) -> bool:
    model, x = make_model(), np.random.default_rng(2).standard_normal((8, LONGEST, WIDTH), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "engine.kiln")

        def cycle() -> None:
            tensorkiln.build(model, device=device).save(path)
            check_answer(tensorkiln.load(path), x)

        return stays_flat("cycles", cycles, cycle, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--shapes", type=int, default=1000)
    parser.add_argument("--texts", type=int, default=20_000)
    parser.add_argument("--cycles", type=int, default=1000)
    options = parser.parse_args()
    flat = [
        soak_runs(options.device, options.runs, options.shapes),
        soak_texts(options.device, options.texts),
        soak_cycles(options.device, options.cycles),
    ]
    sys.exit(0 if all(flat) else 1)


if __name__ == "__main__":
    main()
