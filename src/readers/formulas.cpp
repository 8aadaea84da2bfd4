#include "readers/formulas.hpp"

#include <cmath>
#include <utility>

#include "ir/limits.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// `near_zero` serves where the plain formula would cancel, and x itself where even that would underflow.
Value by_magnitude(Builder& b, Value x, Value near_zero, Value elsewhere) {
  const Value size = unary(b, UnaryFn::kAbs, x);
  return where(b, less_than(b, size, 1e-20), x, where(b, less_than(b, size, 0.5), near_zero, elsewhere));
}

}  // namespace

void expect_rank(Value x, int lowest, int highest, std::string_view role) {
  if (x.rank() >= lowest && x.rank() <= highest) return;
  refuse("{} is {}, but must have rank {}{}", role, to_string(x.type()), x.rank() < lowest ? lowest : highest,
         lowest == highest   ? ""
         : x.rank() < lowest ? " or more"
                             : " or less");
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

Value log_one_plus(Builder& b, Value x) {
  const Value half = unary(b, UnaryFn::kAtanh, divide(b, x, add(b, x, 2.0)));
  return by_magnitude(b, x, add(b, half, half), unary(b, UnaryFn::kLog, add(b, x, 1.0)));
}

Value exp_minus_one(Builder& b, Value x) {
  const Value t = unary(b, UnaryFn::kTanh, mul(b, x, 0.5));
  return by_magnitude(b, x, divide(b, add(b, t, t), sub(b, 1.0, t)), sub(b, unary(b, UnaryFn::kExp, x), 1.0));
}

Value log_sum_exp(Builder& b, Value x, const Ints& axes) {
  const Value largest = reduce(b, ReduceFn::kMax, x, axes, true);
  const Value shift = where(b, unary(b, UnaryFn::kIsInf, largest), scalar(b, x.dtype(), 0), largest);
  const Value sum = reduce(b, ReduceFn::kSum, unary(b, UnaryFn::kExp, sub(b, x, shift)), axes, true);
  return add(b, unary(b, UnaryFn::kLog, sum), shift);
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

Value cube_root(Builder& b, Value x) {
  const Value root = binary(b, BinaryFn::kPow, unary(b, UnaryFn::kAbs, x), 1.0 / 3);
  return mul(b, root, unary(b, UnaryFn::kSign, x));
}

Value floor_quotient(Builder& b, Value x, Value y) {
  // Sizes cannot overflow, and this form keeps them symbolic.
  if (b.known_dims(x) && !x.constant()) return divide(b, sub(b, x, binary(b, BinaryFn::kMod, x, y)), y);
  const Value truncated = divide(b, x, y);
  const Value is_floor = equal_to(b, binary(b, BinaryFn::kMod, x, y), binary(b, BinaryFn::kRem, x, y));
  return where(b, is_floor, truncated, sub(b, truncated, 1.0));
}

Value logical_not(Builder& b, Value x) { return unary(b, UnaryFn::kNot, cast(b, x, DType::kBool)); }

Value is_finite(Builder& b, Value x) {
  const Value is_nan = unary(b, UnaryFn::kIsNan, x);
  return logical_not(b, binary(b, BinaryFn::kOr, is_nan, unary(b, UnaryFn::kIsInf, x)));
}

Value all_true(Builder& b, Value flags) {
  return reduce(b, ReduceFn::kMin, reshape(b, flags, {product(flags.shape())}), {0}, false);
}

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

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Value replace_axes(Builder& b, Value x, int first, int last, const Shape& sizes) {
  Shape shape = sizes_between(x, 0, first);
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  for (const Dim& size : sizes_between(x, last, x.rank())) shape.push_back(size);
  return reshape(b, x, shape);
}

Shape inferred_at_run_time(Builder& b, Value x, Value target) {
  const Value given = reduce(b, ReduceFn::kProd, unary(b, UnaryFn::kAbs, target), {0}, true);
  const Value rest = divide(b, dim_scalar(b, product(x.shape())), maximum(b, given, 1.0));
  return b.dims(where(b, equal_to(b, target, -1.0), rest, target), 0);
}

Value slice_at(Builder& b, Value x, std::int64_t axis, const Dim& index) {
  return squeeze(b, narrow(b, x, axis, index, 1), {axis});
}

Values split_evenly(Builder& b, Value x, std::int64_t axis, std::int64_t parts) {
  if (parts < 1 || parts > kMaxResults) refuse("it cannot split a tensor into {} parts", parts);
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
  if (terms.empty()) refuse("there is nothing to add");
  Value total = terms[0];
  for (std::size_t i = 1; i < terms.size(); ++i) total = add(b, total, terms[i]);
  return total;
}

Value product_of_matrices(Builder& b, Value x, Value y, bool transpose_x, bool transpose_y) {
  if (transpose_x && x.rank() > 1) x = move_axis(b, x, -1, -2);
  if (transpose_y && y.rank() > 1) y = move_axis(b, y, -1, -2);
  return matmul(b, x, y);
}

void count_overhang(op::Pool& pool) {
  pool.count_padding = true;
  for (std::size_t i = 0; i < pool.overhang.size(); ++i) {
    pool.window.pads_end[i] = pool.window.pads_end[i] + std::exchange(pool.overhang[i], 0);
  }
}

Value pad_axes(Builder& b, Value x, const Shape& widths, PadMode mode, Value fill) {
  if (std::ssize(widths) != 2 * x.rank())
    refuse("the paddings {} do not fit {}", to_string(widths), to_string(x.type()));
  op::Pad pad{mode};
  for (std::size_t i = 0; i < widths.size(); ++i) (i % 2 ? pad.end : pad.begin).push_back(widths[i]);
  return b.add(pad, {x, fill});
}

Value depth_to_space(Builder& b, Value x, std::int64_t block, bool blocks_outer) {
  expect_rank(x, 4, "the input");
  if (block < 1) refuse("the block size {} is not positive", block);
  const Dim channels = floor_div(x.dim(1), Dim(block) * block);
  const Value parts =
      replace_axes(b, x, 1, 2, blocks_outer ? Shape{block, block, channels} : Shape{channels, block, block});
  const Value moved = transpose(b, parts, blocks_outer ? Ints{0, 3, 4, 1, 5, 2} : Ints{0, 1, 4, 2, 5, 3});
  return reshape(b, moved, {x.dim(0), channels, x.dim(2) * block, x.dim(3) * block});
}

Value space_to_depth(Builder& b, Value x, std::int64_t block, bool blocks_outer) {
  expect_rank(x, 4, "the input");
  if (block < 1) refuse("the block size {} is not positive", block);
  const Dim height = floor_div(x.dim(2), block), width = floor_div(x.dim(3), block);
  const Value parts = replace_axes(b, x, 2, 4, {height, block, width, block});
  const Value moved = transpose(b, parts, blocks_outer ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4});
  return reshape(b, moved, {x.dim(0), x.dim(1) * block * block, height, width});
}

}  // namespace kiln
