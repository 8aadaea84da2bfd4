"""Fused attention on the GPU, in TFLOP/s, beside cuDNN's as PyTorch calls it.

python bench/attention.py                           # heads of 64, 128 and 256, with and without a mask
python bench/attention.py 8,12,1500,64 1,16,4096,128:causal:bf16

A case is batch, heads, tokens and the size of a head. A causal one counts half the operations. Each figure is the
median of single runs of a CUDA graph, and the error is against PyTorch's plain attention in FP32, for one head.
"""

import argparse
from dataclasses import dataclass

import onnx
import torch
from gpu_measure import median_of
from gpu_peer import graph_milliseconds
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tensorkiln

# As FlashAttention-3's paper has them: 16,384 tokens in all, and a model's width of 2,048.
TABLE = [
    f"{16384 // tokens},{2048 // depth},{tokens},{depth}{mask}"
    for depth in (64, 128, 256)
    for tokens, mask in ((2048, ""), (8192, ""), (8192, ":causal"))
]


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    tokens: int
    depth: int
    causal: bool
    bfloat: bool

    @classmethod
    def parse(cls, text: str) -> "Case":
        sizes, *words = text.split(":")
        if set(words) - {"causal", "bf16"}:
            raise ValueError(text)
        batch, heads, tokens, depth = map(int, sizes.split(","))
        return cls(batch, heads, tokens, depth, "causal" in words, "bf16" in words)

    def __str__(self) -> str:
        return f"{self.batch},{self.heads},{self.tokens},{self.depth}" + ":causal" * self.causal + ":bf16" * self.bfloat

    def model(self) -> onnx.ModelProto:
        kind = f"{'bfloat16' if self.bfloat else 'float16'}[{self.batch}, {self.tokens}, {self.heads * self.depth}]"
        settings = f"q_num_heads = {self.heads}, kv_num_heads = {self.heads}, is_causal = {int(self.causal)}"
        graph = f"g ({kind} q, {kind} k, {kind} v) => ({kind} y) {{ y = Attention<{settings}>(q, k, v) }}"
        return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]> {graph}')

    def teraflops(self, milliseconds: float) -> float:
        return (2 if self.causal else 4) * self.batch * self.heads * self.tokens**2 * self.depth / milliseconds / 1e9


def measure(case: Case, engine: tensorkiln.Engine) -> str:
    dtype = torch.bfloat16 if case.bfloat else torch.float16
    tensors = torch.randn(4, case.batch, case.tokens, case.heads * case.depth, device="cuda", dtype=dtype)
    context = engine.context()
    for name, tensor in zip("qkvy", tensors, strict=True):
        context.bind(name, tensor)
    torch.cuda.synchronize()
    ours = median_of(context.timed_run)
    q, k, v, y = tensors.unflatten(-1, (case.heads, case.depth)).transpose(2, 3)
    with sdpa_kernel(SDPBackend.MATH):
        expected = scaled_dot_product_attention(*(x[-1:, -1:].float() for x in (q, k, v)), is_causal=case.causal)
    error = float((y[-1:, -1:] - expected).norm() / expected.norm())
    line = f"{case!s:28} {case.teraflops(ours):5.0f} TFLOP/s  error {error:.1e}  {engine.layers[-1].kernel:24}"
    if case.depth > 256:
        return line

    def run_peer() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            scaled_dot_product_attention(q, k, v, is_causal=case.causal)

    run_peer()
    peer = graph_milliseconds(run_peer)
    return f"{line}  cuDNN {case.teraflops(peer):5.0f} ({peer / ours:.2f}x)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=Case.parse, metavar="BATCH,HEADS,TOKENS,DEPTH[:causal][:bf16]")
    for case in parser.parse_args().cases or map(Case.parse, TABLE):
        print(measure(case, tensorkiln.build(case.model(), device="cuda")), flush=True)


if __name__ == "__main__":
    main()
