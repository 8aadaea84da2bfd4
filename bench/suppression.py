"""Non-maximum suppression of 8,400 boxes in 80 classes, beside ONNX Runtime's on one CPU thread.

python bench/suppression.py [--device cuda]    # which needs PyTorch
"""

import argparse
import functools
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime

import tensorkiln

ANCHORS, CLASSES, KEPT = 8400, 80, 100
HEADER = '<ir_version: 10, opset_import: ["": 18, "TRT": 1]>'


def models(least: float) -> tuple[bytes, bytes]:
    """With ONNX's op, which keeps KEPT of each class, and with TensorRT's plugin, which keeps as many in all."""
    standard = f"""g (float[1,{ANCHORS},4] boxes, float[1,{CLASSES},{ANCHORS}] scores) => (int64[?,3] kept)
        <int64 limit = {{{KEPT}}}, float overlap = {{0.45}}, float least = {{{least}}}>
        {{ kept = NonMaxSuppression(boxes, scores, limit, overlap, least) }}"""
    plugin = f"""g (float[1,{ANCHORS},4] boxes, float[1,{ANCHORS},{CLASSES}] scores)
        => (int32[1,1] count, float[] corners, float[] best, int32[] labels) {{
        count, corners, best, labels = TRT.EfficientNMS_TRT<
            iou_threshold=0.45, score_threshold={least}, max_output_boxes={KEPT}>(boxes, scores) }}"""
    first, second = (onnx.parser.parse_model(HEADER + text).SerializeToString() for text in (standard, plugin))
    return first, second


def milliseconds(run: Callable[[], Any]) -> float:
    return min(timeit.repeat(run, number=5, repeat=20)) / 5 * 1e3


def device_milliseconds(engine: tensorkiln.Engine, inputs: list[Any]) -> float:
    if engine.device != "cpu":
        import torch

        inputs = [torch.from_numpy(array).to(engine.device) for array in inputs]
    context = engine.context()
    for spec, array in zip(engine.inputs, inputs, strict=True):
        context.bind(spec.name, array)
    return min(context.timed_run() for _ in range(100))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="of the engine with the plugin")
    device = parser.parse_args().device
    random = np.random.default_rng(0)
    low = random.uniform(0, 560, (1, ANCHORS, 2))
    boxes = np.concatenate([low, low + random.uniform(10, 200, low.shape)], -1).astype(np.float32)
    scores = random.random((1, CLASSES, ANCHORS), np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    print(
        f"| Scores that pass | ONNX Runtime | NonMaxSuppression, CPU | EfficientNMS_TRT, {device} |\n|---|--:|--:|--:|"
    )
    for least in (0.9995, 0.99, 0.9, 0.25):
        standard, plugin = models(least)
        feed = {"boxes": boxes, "scores": scores}
        peer = functools.partial(onnxruntime.InferenceSession(standard, options).run, None, feed)
        ours = functools.partial(tensorkiln.build(standard, device="cpu", threads=1).run, feed)
        np.testing.assert_array_equal(ours()["kept"], peer()[0])
        engine = tensorkiln.build(plugin, device=device, threads=1)
        fixed = device_milliseconds(engine, [boxes, np.ascontiguousarray(scores.transpose(0, 2, 1))])
        print(f"| {1 - least:.2%} | {milliseconds(peer):.2f} ms | {milliseconds(ours):.2f} ms | {fixed:.3f} ms |")


if __name__ == "__main__":
    main()
