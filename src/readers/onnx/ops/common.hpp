// What several families of ops share.
#pragma once

#include <limits>
#include <span>

#include "readers/formulas.hpp"
#include "readers/onnx/ops/rules.hpp"

namespace kiln::onnx {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// ---- common.cpp ----

void expect_count(std::size_t count, std::size_t expected, std::string_view role);
/// Axes from 0, in the order given. Refuses a repeated one.
Ints ordered_axes(const Ints& axes, int rank);
/// `total / parts`, which must be whole.
Dim equal_share(Builder& b, const Dim& total, const Dim& parts, std::string_view role);

/// In float32 if it is a narrower float, so that a formula rounds only once.
Value widen(Builder& b, Value x);
/// x + y, or x if y is none.
Value add_optional(Builder& b, Value x, Value y);
Value pad_constant(Builder& b, Value x, const Shape& begin, const Shape& end, Value fill);

// ---- elementwise.cpp ----

/// The activation that a recurrent or fused op names; `parameters` are its alpha and beta, as far as they are given.
Value activation(Builder& b, std::string_view name, Value x, std::span<const double> parameters);
std::size_t activation_parameter_count(std::string_view name);

// ---- products.cpp ----

Value gemm(Builder& b, const Call& c, Value x, Value y, Value bias);

// ---- windows.cpp ----

/// The node's strides, dilations and padding, for channels-last `x`.
Window window_of(const Call& c, Value x, const Ints& kernel);
/// The spatial sizes of [O, C, kernel...] weights.
Ints kernel_of(const Call& c, Value weights);
/// Conv and AveragePool on channels-first tensors; `bias` may be none.
Value convolution(Builder& b, const Call& c, Value x, Value weights, Value bias);
Value average_pool(Builder& b, const Call& c, Value x);

// ---- quantized.cpp ----

/// Quantises `x` by its own range, multiplies it by 8-bit weights, and scales the sums back. `zero` may be none.
Value dynamically_quantized_matmul(Builder& b, Value x, Value weights, Value scale, Value zero);

// ---- microsoft.cpp ----

/// (result, present) for `all`, the projected queries, keys and values side by side. The others may be none.
Items packed_attention(Builder& b, const Call& c, Value all, Value mask, Value past, Value bias);

// ---- attention.cpp ----

/// A rotary embedding of the first features on the last of four axes, which has one angle for each pair of them.
Value rotate_heads(Builder& b, Value x, Value cos, Value sin, bool interleaved);
/// [B, S, H * D] to [B, S, H, D], and back.
Value split_heads(Builder& b, Value x, const Dim& heads);
Value merge_heads(Builder& b, Value x);
/// Between [B, S, H, D] and [B, H, S, D].
Value swap_heads(Builder& b, Value x);

}  // namespace kiln::onnx
