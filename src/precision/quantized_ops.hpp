// The nodes of an INT8 or FP8 layer, for calibrated and for already quantised models alike.
#pragma once

#include <vector>

#include "passes/match.hpp"

namespace kiln {

/// Beyond this depth, sums of 255 * 128 no longer fit in 32 bits.
constexpr std::int64_t kDeepestIntegerSum = 65000;

/// real = (stored - zero) * scale
struct Encoding {
  DType dtype = DType::kInt8;
  std::vector<double> scales;  ///< One, or one for each channel.
  std::int64_t zero = 0;

  bool operator==(const Encoding&) const = default;
};

/// A float32 literal: a vector, or a scalar if there is one number.
Value float_literal(Builder& b, const std::vector<double>& numbers);
Value quantized(Builder& b, Value x, const Encoding& encoding);
Value dequantized(Builder& b, Value stored, const Encoding& encoding);

/// Whether the op only moves or picks elements, so that it commutes with a per-tensor encoding.
bool works_on_stored(const Op& op);
/// A float Conv or MatMul with no epilogue, whose second operand has the rank of weights.
bool has_layer_form(const Node& node);
/// Such a product with constant weights, which can take over a bias, a zero point and equalising factors. Any other
/// quantised product only multiplies two tensors and their scales.
bool is_weighted_layer(const Node& node);
/// The operands of a quantised product that need a range.
std::vector<Value> activations_of(const Node& product);
bool pads_input(const Node& product);
/// Reduces constant weights to a vector over their output channels.
Value per_output_channel(Builder& b, ReduceFn fn, const Node& product, Value weights);

/// The sums of `product` on 8-bit operands. The input's zero point is still in them.
Value stored_sums(Builder& b, const Node& product, Value x, std::int64_t zero, Value weights);
/// sums * scale + offset in float32; `offset` may be none.
Value rescaled(Builder& b, Value sums, Value scale, Value offset);
/// `offset`, which may be none, less what the input's zero point adds to the sums of these weights.
Value without_zero_point(Builder& b, const Node& product, Value weights, std::int64_t zero, Value scale, Value offset);
/// The constant that the only reader of `product` adds to each channel; else none.
Value bias_of(const Graph& graph, const Node& product);

}  // namespace kiln
