// Quantised ops. The QLinear ones become Dequantize, the float op and Quantize; the Integer ones stay integer products.
#include <algorithm>

#include "ir/limits.hpp"
#include "readers/onnx/ops/common.hpp"
#include "readers/onnx/ops/packed.hpp"
#include "support/numeric.hpp"

namespace kiln::onnx {
namespace {

/// A scale or zero point, shaped to broadcast against `x`: one for all, one along `axis`, or one for each block.
Value spread(Builder& b, Value parameter, Value x, std::int64_t axis, std::int64_t block = 0) {
  if (product(parameter.shape()) == 1) return reshape(b, parameter, {});
  if (block == 0) return parameter.rank() == 1 ? along_axis(b, parameter, axis, x.rank()) : parameter;
  return gather(b, parameter, divide(b, counting(b, x.dim(axis)), dim_scalar(b, block)), axis);
}

Value quantize(Builder& b, Value x, Value scale, Value zero) {
  if (is_integer(zero.dtype())) return b.add(op::Quantize{}, {x, scale, zero});
  if (is_fp8(zero.dtype())) return b.add(op::Quantize{}, {x, scale, scalar(b, zero.dtype(), 0)});
  const Value ratio = divide(b, widen(b, x), widen(b, scale));
  // Only the 4-bit float adds its zero point; the 8-bit ones must not have one.
  return cast(b, zero.dtype() == DType::kFloat4E2M1FN ? add(b, ratio, widen(b, zero)) : ratio, zero.dtype());
}

Value dequantize(Builder& b, Value q, Value scale, Value zero) {
  if (is_integer(q.dtype()) || is_fp8(q.dtype())) return b.add(op::Dequantize{}, {q, scale, zero});
  return cast(b, mul(b, sub(b, widen(b, q), widen(b, zero)), widen(b, scale)), scale.dtype());
}

Value zero_point(Builder& b, const Call& c, std::size_t index, DType dtype) {
  return c.optional(index) ? c[index] : scalar(b, dtype, 0);
}

Value quantize_op(Builder& b, const Call& c) {
  const Value zero = zero_point(b, c, 2, c.dtype("output_dtype", DType::kUInt8));
  if (is_float(zero.dtype()) && !c.flag("saturate", true)) refuse("saturate=0 is not supported");
  const DType precision = c.dtype("precision", is_float(c[1].dtype()) ? c[1].dtype() : DType::kFloat32);
  const Value x = is_float(c[0].dtype()) && c.integer("precision", 0) == 0 ? c[0] : cast(b, c[0], precision);
  const auto fit = [&](Value v) { return spread(b, v, x, c.integer("axis", 1), c.integer("block_size", 0)); };
  return quantize(b, x, fit(cast(b, c[1], precision)), fit(zero));
}

Value real_values(Builder& b, const QuantizedTensor& x, DType dtype) {
  if (const Value packed = as_packed_weights(b, x, dtype)) return packed;
  const auto fit = [&](Value v) { return spread(b, v, x.values, x.axis, x.block); };
  const Value scale = dtype == x.scales.dtype() ? x.scales : widen(b, x.scales);
  return cast(b, dequantize(b, x.values, fit(scale), fit(x.zeros ? x.zeros : scalar(b, x.values.dtype(), 0))), dtype);
}

Value dequantize_op(Builder& b, const Call& c) {
  const DType dtype = c.dtype("output_dtype", c[1].dtype());
  return real_values(b, {c[0], c[1], c.optional(2), c.integer("axis", 1), c.integer("block_size", 0)}, dtype);
}

// TensorRT's names for the FP8 pair, from before opset 19.

Value trt_fp8_quantize_op(Builder& b, const Call& c) {
  return quantize(b, c[0], spread(b, c[1], c[0], c.integer("axis", 1)), scalar(b, DType::kFloat8E4M3FN, 0));
}

Value trt_fp8_dequantize_op(Builder& b, const Call& c) {
  if (!is_fp8(c[0].dtype())) refuse("its input must be float8_e4m3fn, not {}", to_string(c[0].dtype()));
  return real_values(b, {c[0], c[1], {}, c.integer("axis", 1), 0}, c[1].dtype());
}

Value gather_block_quantized_op(Builder& b, const Call& c) {
  const QuantizedTensor table{c[0], c[2], c.optional(3), c.integer("quantize_axis", 1), c.positive("block_size", 128)};
  const Value rows = c[0].dtype() == DType::kUInt8 ? unpack_bytes(b, table, c.positive("bits", 4))
                                                   : real_values(b, table, c[2].dtype());
  return gather(b, rows, c[1], c.integer("gather_axis", 0));
}

/// (uint8 values, scale, zero point) for the range that `x` spans.
Items quantize_dynamically(Builder& b, Value x) {
  const Ints axes = axis_range(0, x.rank());
  const Value low = minimum(b, reduce(b, ReduceFn::kMin, x, axes, false), 0.0);
  const Value span = sub(b, maximum(b, reduce(b, ReduceFn::kMax, x, axes, false), 0.0), low);
  const Value scale = where(b, equal_to(b, span, 0.0), scalar(b, x.dtype(), 1), divide(b, span, 255.0));
  const Value zero = quantize(b, unary(b, UnaryFn::kNeg, low), scale, scalar(b, DType::kUInt8, 0));
  return {quantize(b, x, scale, zero), scale, zero};
}

/// Inputs `first` to `first + 2` are a quantised tensor, its scale and its zero point.
Value real_input(Builder& b, const Call& c, std::size_t first, std::int64_t axis = 1) {
  const Value q = c[first];
  return dequantize(b, q, spread(b, widen(b, c[first + 1]), q, axis),
                    spread(b, zero_point(b, c, first + 2, q.dtype()), q, axis));
}

/// Quantises by the scale at input `first` and the zero point after it.
Value quantized_output(Builder& b, const Call& c, Value y, std::size_t first, DType fallback) {
  return quantize(b, y, widen(b, c.scalar(first)), reshape(b, zero_point(b, c, first + 1, fallback), {}));
}

/// An int32 bias, whose scale is the product of the operands'.
Value real_bias(Builder& b, const Call& c, std::size_t index) {
  if (!c.optional(index)) return {};
  return mul(b, cast(b, c[index], DType::kFloat32), mul(b, widen(b, c.scalar(1)), widen(b, c[4])));
}

Value qlinear_conv_op(Builder& b, const Call& c) {
  const Value y = convolution(b, c, real_input(b, c, 0), real_input(b, c, 3, 0), real_bias(b, c, 8));
  return quantized_output(b, c, y, 6, c[0].dtype());
}

Value qlinear_matmul_op(Builder& b, const Call& c) {
  return quantized_output(b, c, matmul(b, real_input(b, c, 0, -2), real_input(b, c, 3, -1)), 6, c[0].dtype());
}

Value qgemm_op(Builder& b, const Call& c) {
  const Value bias = c.optional(6) ? affine(b, real_bias(b, c, 6), c.real("alpha", 1)) : Value();
  const Value y = gemm(b, c, real_input(b, c, 0), real_input(b, c, 3, c.flag("transB") ? 0 : 1), bias);
  return c.optional(7) ? quantized_output(b, c, y, 7, c[0].dtype()) : y;
}

template <BinaryFn fn>
Value qlinear_binary_op(Builder& b, const Call& c) {
  return quantized_output(b, c, binary(b, fn, real_input(b, c, 0), real_input(b, c, 3)), 6, c[0].dtype());
}

template <Value (*apply)(Builder&, const Call&, Value)>
Value qlinear_unary_op(Builder& b, const Call& c) {
  const Value x = real_input(b, c, 0);
  const Value y = c.flag("channels_last") ? to_channels_last(b, apply(b, c, to_channels_first(b, x))) : apply(b, c, x);
  return quantized_output(b, c, y, 3, c[0].dtype());
}

Value sigmoid_of(Builder& b, const Call&, Value x) { return unary(b, UnaryFn::kSigmoid, x); }
Value global_average_of(Builder& b, const Call&, Value x) {
  return reduce(b, ReduceFn::kMean, x, axis_range(2, x.rank()), true);
}
Value leaky_relu_of(Builder& b, const Call& c, Value x) {
  return activation(b, "LeakyRelu", x, std::vector{c.real("alpha", 0.01)});
}
Value softmax_of(Builder& b, const Call& c, Value x) {
  const int axis = c.axis(x.rank(), -1);
  return c.integer("opset") >= 13 ? softmax(b, x, axis) : reshape(b, softmax(b, flatten(b, x, axis), 1), x.shape());
}

Value qlinear_where_op(Builder& b, const Call& c) {
  return quantized_output(b, c, where(b, c[0], real_input(b, c, 1), real_input(b, c, 4)), 7, c[1].dtype());
}

Value qlinear_concat_op(Builder& b, const Call& c) {
  std::vector<Value> parts;
  for (std::size_t i = 2; i < c.items().size(); i += 3) parts.push_back(real_input(b, c, i));
  return quantized_output(b, c, concat(b, parts, c.integer("axis")), 0, c[2].dtype());
}

/// In int32; none if it is absent or all zeros.
Value nonzero_offset(Builder& b, Value zero) {
  const std::optional<Tensor> known = zero ? b.known_value(zero) : std::nullopt;
  if (!zero || (known && known->to_ints() == Ints(static_cast<std::size_t>(known->size()), 0))) return {};
  return cast(b, zero, DType::kInt32);
}

// (x - a)(w - z) = xw - a * sum(w - z) - z * sum(x), which keeps the large product in 8 bits.

Value integer_matmul(Builder& b, Value x, Value w, Value x_zero, Value w_zero) {
  if (w.rank() == 1) return squeeze(b, integer_matmul(b, x, unsqueeze(b, w, {1}), x_zero, w_zero), {-1});
  if (x.rank() == 1) return squeeze(b, integer_matmul(b, unsqueeze(b, x, {0}), w, x_zero, w_zero), {-2});
  Value sums = matmul(b, x, w), centred = cast(b, w, DType::kInt32);
  if (const Value offset = nonzero_offset(b, w_zero)) {
    const Value z = spread(b, offset, w, -1);
    sums = sub(b, sums, mul(b, z, reduce(b, ReduceFn::kSum, cast(b, x, DType::kInt32), {-1}, true)));
    centred = sub(b, centred, z);
  }
  const Value a = nonzero_offset(b, x_zero);
  return a ? sub(b, sums, mul(b, spread(b, a, x, -2), reduce(b, ReduceFn::kSum, centred, {-2}, true))) : sums;
}

Value conv_integer_op(Builder& b, const Call& c) {
  expect_rank(c[0], 3, kMaxRank, "the input");
  expect_rank(c[1], c[0].rank(), "the weights");
  Value x = to_channels_last(b, c[0]);
  const Value w = to_channels_last(b, c[1]), a = nonzero_offset(b, c.optional(2));
  op::Conv conv{window_of(c, x, kernel_of(c, c[1])), c.positive("group", 1)};
  if (a) {  // Padding stands for real zeros.
    const auto all_axes = [](const Shape& pads) { return joined(joined({0}, pads), {0}); };
    x = pad_constant(b, x, all_axes(conv.window.pads_begin), all_axes(conv.window.pads_end), c.scalar(2));
    conv.window.pads_begin = conv.window.pads_end = Shape(conv.window.strides.size(), 0);
  }
  Value sums = b.add(conv, {x, w}), centred = cast(b, w, DType::kInt32);
  if (const Value z = nonzero_offset(b, c.optional(3))) {
    Shape ones = w.shape();
    if (conv.groups == 1) ones[0] = 1;
    sums = sub(b, sums, mul(b, z, b.add(conv, {x, full(b, w.dtype(), ones, 1)})));
    centred = sub(b, centred, spread(b, z, w, 0));
  }
  if (a) sums = sub(b, sums, mul(b, a, reduce(b, ReduceFn::kSum, centred, axis_range(1, w.rank()), false)));
  return to_channels_first(b, sums);
}

Value scaled_sums(Builder& b, Value sums, Value x_scale, Value w_scale, Value bias) {
  const Value y = mul(b, cast(b, sums, DType::kFloat32), mul(b, widen(b, x_scale), widen(b, w_scale)));
  return add_optional(b, cast(b, y, w_scale.dtype()), bias);
}

Value matmul_to_float_op(Builder& b, const Call& c) {
  const Value sums = integer_matmul(b, c[0], c[1], c.optional(4), c.optional(5));
  return scaled_sums(b, sums, spread(b, c[2], c[0], -2), c[3], c.optional(6));
}

Value dynamic_matmul_op(Builder& b, const Call& c) {
  return add_optional(b, dynamically_quantized_matmul(b, c[0], c[1], c[2], c.optional(3)), c.optional(4));
}

Items quantized_attention_op(Builder& b, const Call& c) {
  const Value sums = integer_matmul(b, c[0], c[1], c.optional(6), c.optional(7));
  return packed_attention(b, c, scaled_sums(b, sums, c[3], c[4], c[2]), c.optional(5), c.optional(8), {});
}

}  // namespace

Value dynamically_quantized_matmul(Builder& b, Value x, Value weights, Value scale, Value zero) {
  const Items bytes = quantize_dynamically(b, x);
  return scaled_sums(b, integer_matmul(b, bytes[0].tensor, weights, bytes[2].tensor, zero), bytes[1].tensor, scale, {});
}

Rules quantized_rules() {
  return {
      {"QuantizeLinear", quantize_op, "axis block_size output_dtype precision saturate"},
      {"DequantizeLinear", dequantize_op, "axis block_size output_dtype"},
      {"DynamicQuantizeLinear", [](Builder& b, const Call& c) { return quantize_dynamically(b, c[0]); }},
      {"QLinearConv", qlinear_conv_op, "auto_pad dilations group kernel_shape pads strides"},
      {"QLinearMatMul", qlinear_matmul_op},
      {"ConvInteger", conv_integer_op, "auto_pad dilations group kernel_shape pads strides"},
      {"MatMulInteger",
       [](Builder& b, const Call& c) { return integer_matmul(b, c[0], c[1], c.optional(2), c.optional(3)); }},
      {"trt.TRT_FP8QuantizeLinear", trt_fp8_quantize_op, "axis"},
      {"trt.TRT_FP8DequantizeLinear", trt_fp8_dequantize_op, "axis"},
      {"com.microsoft.QuantizeLinear", quantize_op, "axis"},
      {"com.microsoft.DequantizeLinear", dequantize_op, "axis"},
      {"com.microsoft.QGemm", qgemm_op, "alpha transA transB"},
      {"com.microsoft.QLinearAdd", qlinear_binary_op<BinaryFn::kAdd>},
      {"com.microsoft.QLinearMul", qlinear_binary_op<BinaryFn::kMul>},
      {"com.microsoft.QLinearConcat", qlinear_concat_op, "axis"},
      {"com.microsoft.QLinearWhere", qlinear_where_op},
      {"com.microsoft.QLinearSigmoid", qlinear_unary_op<sigmoid_of>},
      {"com.microsoft.QLinearLeakyRelu", qlinear_unary_op<leaky_relu_of>, "alpha"},
      {"com.microsoft.QLinearSoftmax", qlinear_unary_op<softmax_of>, "axis opset"},
      {"com.microsoft.QLinearGlobalAveragePool", qlinear_unary_op<global_average_of>, "channels_last"},
      {"com.microsoft.QLinearAveragePool", qlinear_unary_op<average_pool>,
       "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"},
      {"com.microsoft.MatMulNBits", matmul_n_bits, "K N bits block_size accuracy_level"},
      {"com.microsoft.GatherBlockQuantized", gather_block_quantized_op, "bits block_size gather_axis quantize_axis"},
      {"com.microsoft.QAttention", quantized_attention_op, "num_heads unidirectional mask_filter_value scale"},
      {"com.microsoft.MatMulIntegerToFloat", matmul_to_float_op},
      {"com.microsoft.DynamicQuantizeMatMul", dynamic_matmul_op},
  };
}

}  // namespace kiln::onnx
