// What several families of ops share.
#pragma once

#include <limits>
#include <span>

#include "readers/onnx/ops/rules.hpp"

namespace kiln::onnx {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// ---- common.cpp ----

void expect_rank(Value x, int lowest, int highest, std::string_view role);
inline void expect_rank(Value x, int rank, std::string_view role) { expect_rank(x, rank, rank, role); }
void expect_count(std::size_t count, std::size_t expected, std::string_view role);
/// Axes from 0, in the order given. Refuses a repeated one.
Ints ordered_axes(const Ints& axes, int rank);
Shape sub_shape(Value x, int first, int last);
Shape joined(Shape front, const Shape& back);
/// `total / parts`, which must be whole.
Dim split_evenly(Builder& b, const Dim& total, const Dim& parts, std::string_view role);

/// In float32 if it is a narrower float, so that a formula rounds only once.
Value widen(Builder& b, Value x);
/// x + y, or x if y is none.
Value add_optional(Builder& b, Value x, Value y);
/// x * factor, or x if that is 1.
Value scaled(Builder& b, Value x, double factor);
Value select(Builder& b, Value condition, Value x, double otherwise);
/// int64 0, 1, ... count - 1, shaped to broadcast along `axis` of a tensor of rank `rank`.
Value positions(Builder& b, const Dim& count, std::int64_t axis = 0, int rank = 1);
/// x[..., index, ...]
Value take(Builder& b, Value x, std::int64_t axis, const Dim& index);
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

// ---- microsoft.cpp ----

/// (result, present) for `all`, the projected queries, keys and values side by side. The others may be none.
Items packed_attention(Builder& b, const Call& c, Value all, Value mask, Value past, Value bias);

// ---- attention.cpp ----

/// [B, S, H * D] to [B, S, H, D], and back.
Value split_heads(Builder& b, Value x, const Dim& heads);
Value merge_heads(Builder& b, Value x);
/// Between [B, S, H, D] and [B, H, S, D].
Value swap_heads(Builder& b, Value x);

}  // namespace kiln::onnx
