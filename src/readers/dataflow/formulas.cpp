#include <cmath>

#include "readers/dataflow/layers.hpp"

namespace kiln::dataflow {

void expect_rank(Value x, int lowest, int highest) {
  if (x.rank() >= lowest && x.rank() <= highest) return;
  refuse("an operand is {}, but should have {} axes", to_string(x.type()),
         lowest == highest ? format("{}", lowest) : format("{} to {}", lowest, highest));
}

Value affine(Builder& b, Value x, double factor, double offset) {
  if (factor != 1) x = mul(b, x, factor);
  return offset == 0 ? x : add(b, x, offset);
}

Value leaky_relu(Builder& b, Value x, Value slope) {
  const Value negative = less_than(b, x, 0.0);
  return where(b, negative, mul(b, x, slope), x);
}

Value elu(Builder& b, Value x, double alpha) {
  const Value negative = less_than(b, x, 0.0);
  return where(b, negative, affine(b, unary(b, UnaryFn::kExp, x), alpha, -alpha), x);
}

Value selu(Builder& b, Value x) { return mul(b, elu(b, x, 1.6732632423543772), 1.0507009873554805); }

Value hard_sigmoid(Builder& b, Value x, double slope, double offset) {
  return clip(b, affine(b, x, slope, offset), 0, 1);
}

Value round_half_away(Builder& b, Value x) {
  const Value magnitude = unary(b, UnaryFn::kAbs, x), whole = unary(b, UnaryFn::kFloor, magnitude);
  const Value goes_up = binary(b, BinaryFn::kLessEqual, 0.5, sub(b, magnitude, whole));
  const Value rounded = add(b, whole, cast(b, goes_up, x.dtype()));
  return mul(b, rounded, unary(b, UnaryFn::kSign, x));
}

Value round_towards_zero(Builder& b, Value x) {
  if (!is_float(x.dtype())) return x;
  const Value whole = unary(b, UnaryFn::kFloor, unary(b, UnaryFn::kAbs, x));
  return mul(b, whole, unary(b, UnaryFn::kSign, x));
}

Value logical_not(Builder& b, Value x) { return unary(b, UnaryFn::kNot, cast(b, x, DType::kBool)); }

Value keep_where(Builder& b, Value condition, Value x, double otherwise) {
  return where(b, condition, x, scalar(b, x.dtype(), otherwise));
}

Value vector_norm(Builder& b, Value x, const Ints& axes, double order, double epsilon, bool keep_dims) {
  const Value wide = cast(b, x, compute_type(x.dtype()));
  const auto total = [&](Value terms) {
    return affine(b, reduce(b, ReduceFn::kSum, terms, axes, keep_dims), 1, epsilon);
  };
  if (order == 2) return cast(b, unary(b, UnaryFn::kSqrt, total(mul(b, wide, wide))), x.dtype());
  if (order == 0) return cast(b, total(cast(b, cast(b, x, DType::kBool), wide.dtype())), x.dtype());
  const Value magnitude = unary(b, UnaryFn::kAbs, wide);
  if (std::isinf(order)) {
    return cast(b, reduce(b, order > 0 ? ReduceFn::kMax : ReduceFn::kMin, magnitude, axes, keep_dims), x.dtype());
  }
  return cast(b, binary(b, BinaryFn::kPow, total(binary(b, BinaryFn::kPow, magnitude, order)), 1 / order), x.dtype());
}

Ints axes_or_all(Value x, const Ints& axes) {
  return axes.empty() || x.rank() == 0 ? axis_range(0, x.rank()) : normalize_axes(axes, x.rank());
}

Shape sizes_between(Value x, int first, int last) {
  if (first < 0 || first > last || last > x.rank())
    refuse("{} has no axes {} to {}", to_string(x.type()), first, last - 1);
  return {x.shape().begin() + first, x.shape().begin() + last};
}

Value replace_axes(Builder& b, Value x, int first, int last, const Shape& sizes) {
  Shape shape = sizes_between(x, 0, first);
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  for (const Dim& size : sizes_between(x, last, x.rank())) shape.push_back(size);
  return reshape(b, x, shape);
}

Value slice_at(Builder& b, Value x, std::int64_t axis, const Dim& index) {
  return squeeze(b, narrow(b, x, axis, index, 1), {axis});
}

Values split_evenly(Builder& b, Value x, std::int64_t axis, std::int64_t parts) {
  constexpr std::int64_t kMostParts = 1 << 16;
  if (parts < 1 || parts > kMostParts) refuse("it cannot split a tensor into {} parts", parts);
  return split(b, x, axis, Shape(parts, floor_div(x.dim(axis), parts)));
}

Value flip(Builder& b, Value x, const Ints& axes) {
  for (const std::int64_t axis : axes) x = slice(b, x, axis, {}, {}, -1);
  return x;
}

Value counting(Builder& b, const Dim& count, std::int64_t axis, int rank) {
  return along_axis(b, b.add(op::Iota{count}), axis, rank);
}

Value as_indices(Builder& b, Value x) { return x.dtype() == DType::kInt32 ? x : cast(b, x, DType::kInt64); }

Value one_hot(Builder& b, Value indices, const Dim& depth) {
  const Value column = unsqueeze(b, cast(b, indices, DType::kInt64), {-1});
  return equal_to(b, column, counting(b, depth));
}

Value sum_of(Builder& b, const Values& terms) {
  Value total = terms[0];
  for (std::size_t i = 1; i < terms.size(); ++i) total = add(b, total, terms[i]);
  return total;
}

Value product_of_matrices(Builder& b, Value x, Value y, bool transpose_x, bool transpose_y) {
  if (transpose_x && x.rank() > 1) x = move_axis(b, x, -1, -2);
  if (transpose_y && y.rank() > 1) y = move_axis(b, y, -1, -2);
  return matmul(b, x, y);
}

Value pad_axes(Builder& b, Value x, const Shape& widths, PadMode mode, Value fill) {
  if (std::ssize(widths) != 2 * x.rank())
    refuse("the paddings {} do not fit {}", to_string(widths), to_string(x.type()));
  op::Pad pad{mode};
  for (std::size_t i = 0; i < widths.size(); ++i) (i % 2 ? pad.end : pad.begin).push_back(widths[i]);
  return b.add(pad, {x, fill});
}

}  // namespace kiln::dataflow
