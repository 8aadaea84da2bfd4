"""ONNX forms of the ATen ops that PyTorch's exporter translates inexactly, or without some argument."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core, nn

aten = torch.ops.aten


def like(number: float, x: Any) -> Any:
    return op.CastLike(op.Constant(value_float=number), x)


def expm1(x: Any) -> Any:
    return op.Mul(op.Tanh(op.Mul(x, like(0.5, x))), op.Add(op.Exp(x), like(1, x)))


def log1p(x: Any) -> Any:
    """The quotient undoes the rounding of 1 + x."""
    total = op.Add(x, like(1, x))
    kept = op.Sub(total, like(1, x))
    is_plain = op.Or(op.Equal(kept, like(0, x)), op.Equal(x, like(math.inf, x)))
    return op.Where(is_plain, x, op.Mul(op.Log(total), op.Div(x, kept)))


def logaddexp(x: Any, y: Any, log_of_base: float = 1) -> Any:
    gap = op.Where(op.Equal(x, y), like(0, x), op.Abs(op.Sub(x, y)))  # Two infinities are no distance apart.
    return op.Add(op.Max(x, y), op.Div(op.Softplus(op.Mul(gap, like(-log_of_base, x))), like(log_of_base, x)))


def logaddexp2(x: Any, y: Any) -> Any:
    return logaddexp(x, y, math.log(2))


def atan2(y: Any, x: Any) -> Any:
    def is_negative(value: Any) -> Any:
        return op.Less(op.Add(value, op.Reciprocal(value)), like(0, x))  # As -0 is.

    # Two zeros or two infinities have no quotient.
    slope = op.Where(op.Equal(op.Abs(x), op.Abs(y)), op.Mul(op.Sign(x), op.Sign(y)), op.Div(y, x))
    half_turn = op.Where(is_negative(y), like(-math.pi, x), like(math.pi, x))
    return op.Add(op.Atan(slope), op.Where(is_negative(x), half_turn, like(0, x)))


def divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None or not x.dtype.is_integer():
        return core.aten_div_mode(x, y, rounding_mode)
    return op.Div(x if rounding_mode == "trunc" else op.Sub(x, op.Mod(x, y)), y)


def average_pool(usual: Callable[..., Any], axes: int) -> Callable[..., Any]:
    def translate(
        x: Any,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        if divisor_override is None:
            return usual(x, kernel_size, stride, padding, ceil_mode, count_include_pad)
        if ceil_mode:
            raise NotImplementedError("an average pool with both ceil_mode and divisor_override has no ONNX form")
        window = math.prod(kernel_size) ** (axes // len(kernel_size))
        return op.Mul(usual(x, kernel_size, stride, padding, False, True), like(window / divisor_override, x))

    return translate


def scatter_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    if reduce != "mean":
        return core.aten_scatter_reduce(x, dim, index, source, reduce, include_self)
    sums = core.aten_scatter_reduce(x, dim, index, source, "sum", include_self)
    ones = [op.Expand(like(1, x), op.Shape(tensor)) for tensor in (x, source)]
    for tensor, model in zip(ones, (x, source), strict=True):
        tensor.dtype, tensor.shape = model.dtype, model.shape
    counts = core.aten_scatter_reduce(ones[0], dim, index, ones[1], "sum", include_self)
    return op.Div(op.Sub(sums, op.Mod(sums, counts)) if x.dtype.is_integer() else sums, counts)


def with_query_heads(x: Any, query: Any) -> Any:
    """Repeats each head of grouped keys or values."""
    if x.shape[1] == query.shape[1] or x.shape[1] == 1:
        return x
    groups = op.Expand(op.Unsqueeze(x, [2]), [1, 1, query.shape[1] // x.shape[1], 1, 1])
    return op.Reshape(
        groups, op.Concat(op.Shape(x, end=1), op.Shape(query, start=1, end=2), op.Shape(x, start=2), axis=0)
    )


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A row that its mask hides altogether gives zeros."""
    if attn_mask is None or dropout_p or is_causal or len(query.shape) != 4:
        return nn.aten_scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
    if not attn_mask.dtype.is_floating_point():
        attn_mask = op.Where(attn_mask, like(0, query), like(-math.inf, query))
    if scale is None and isinstance(query.shape[-1], int):
        scale = query.shape[-1] ** -0.5
    factor = (
        op.Reciprocal(op.Sqrt(op.CastLike(op.Shape(query, start=-1), query))) if scale is None else like(scale, query)
    )
    scores = op.MatMul(op.Mul(query, factor), op.Transpose(with_query_heads(key, query), perm=[0, 1, 3, 2]))
    weights = op.Softmax(op.Add(scores, attn_mask), axis=-1)
    return op.MatMul(op.Where(op.IsNaN(weights), like(0, query), weights), with_query_heads(value, query))


def cpu_attention(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    for_gradients = like(0, query)
    return attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa=True), for_gradients


def gpu_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_bias: Any,
    compute_log_sumexp: bool,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    for_gradients = [like(0, query) for _ in range(3)]
    return attention(query, key, value, attn_bias, dropout_p, is_causal, scale), *for_gradients


def embedding(table: Any, ids: Any, *_: Any, **__: Any) -> Any:
    """ONNX would count a negative id from the end. This moves it beyond the table, which is an error."""
    rows = op.CastLike(op.Squeeze(op.Shape(table, end=1)), ids)
    return op.Gather(table, op.Where(op.Less(ids, like(0, ids)), rows, ids))


def translations() -> dict[Any, Callable[..., Any]]:
    return {
        aten.expm1.default: expm1,
        aten.log1p.default: log1p,
        aten.logaddexp.default: logaddexp,
        aten.logaddexp2.default: logaddexp2,
        aten.atan2.default: atan2,
        aten.div.Tensor_mode: divide,
        aten.div.Scalar_mode: divide,
        aten.avg_pool2d.default: average_pool(nn.aten_avg_pool2d, 2),
        aten.avg_pool3d.default: average_pool(nn.aten_avg_pool3d, 3),
        aten.scatter_reduce.two: scatter_reduce,
        aten.scaled_dot_product_attention.default: attention,
        aten._scaled_dot_product_flash_attention_for_cpu.default: cpu_attention,
        aten._scaled_dot_product_efficient_attention.default: gpu_attention,
        aten.embedding.default: embedding,
    }
