"""What `padding_mask` saves on a GPU, for one length and several shares of padding.

python bench/gpu_padding.py minilm_random --batch 256 --length 128
python bench/gpu_padding.py bert_large_random --batch 128 --length 384 --padding 0.54 --precision fp8

Rows have random lengths. A time is the median device time of single runs, with the inputs already on the GPU. The error
is that of the real positions of the first and the last row, against ONNX Runtime in FP32.
"""

import argparse

import numpy as np
import onnxruntime
import torch
from gpu_measure import CALIBRATION_BATCH, EIGHT_BITS, LIMITS, median_of, print_timeline
from models import MODELS, Feeds, model_path, relative_l2, sample_inputs

import tensorkiln


def padded(name: str, batch: int, length: int, share: float, seed: int = 0) -> Feeds:
    """The lengths spread evenly around their mean, as widely as they can."""
    feeds, mean = sample_inputs(name, batch, length, seed), length * (1 - share)
    spread = min(mean - 1, length - mean)
    lengths = np.random.default_rng(seed).permutation(np.linspace(mean - spread, mean + spread, batch).round())
    feeds["attention_mask"] = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return feeds


def build(options: argparse.Namespace, padding_mask: str | None) -> tensorkiln.Engine:
    shape, calibration = (options.batch, options.length), None
    smallest = shape
    if options.precision in EIGHT_BITS:
        smallest = (min(options.batch, CALIBRATION_BATCH), options.length)
        calibration = [padded(options.model, *smallest, 0.5, seed=1)]
    inputs = [tensorkiln.Input(name, min=smallest, opt=shape, max=shape) for name in sample_inputs(options.model)]
    return tensorkiln.build(
        model_path(options.model),
        device="cuda",
        inputs=inputs,
        precision=options.precision,
        calibration=calibration,
        padding_mask=padding_mask,
    )


def measure(
    engine: tensorkiln.Engine, feeds: Feeds, oracle: onnxruntime.InferenceSession, profile: bool = False
) -> tuple[float, float]:
    """Milliseconds, and the error."""
    expected = oracle.run(None, {name: array[[0, -1]] for name, array in feeds.items()})[0]
    context, mask = engine.context(), feeds["attention_mask"]
    output = torch.empty((*mask.shape, expected.shape[-1]), device="cuda")
    for name, array in feeds.items():
        context.bind(name, torch.from_numpy(array).cuda())
    context.bind(engine.outputs[0].name, output)
    milliseconds, is_real = median_of(context.timed_run), mask[[0, -1]] == 1
    if profile:
        print_timeline(engine, context)
    return milliseconds, relative_l2(output[[0, -1]].cpu().numpy()[is_real], expected[is_real])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=[name for name, model in MODELS.items() if model.kind == "text"])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--padding", type=float, nargs="+", default=[0, 0.5, 0.87], help="shares of the positions")
    parser.add_argument("--precision", choices=LIMITS, default="fp16")
    parser.add_argument("--profile", action="store_true", help="print each kernel's time with the setting")
    options = parser.parse_args()
    oracle = onnxruntime.InferenceSession(model_path(options.model), providers=["CPUExecutionProvider"])
    whole, skipping = build(options, None), build(options, "attention_mask")
    gemms = [layer.precision for layer in skipping.layers if layer.op == "MatMul"]
    print(f"{gemms.count(options.precision)} of {len(gemms)} GEMMs are in {options.precision}")
    for share in options.padding:
        feeds = padded(options.model, options.batch, options.length, share)
        without, _ = measure(whole, feeds, oracle)
        with_mask, error = measure(skipping, feeds, oracle, options.profile)
        print(
            f"{1 - feeds['attention_mask'].mean():4.0%} padding  without {without:.3f} ms  with {with_mask:.3f} ms "
            f"({without / with_mask:.2f}x)  {options.batch / with_mask * 1000:.0f} sequences/s  error {error:.1e}"
        )


if __name__ == "__main__":
    main()
