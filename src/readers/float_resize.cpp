#include "readers/float_resize.hpp"

#include <algorithm>

#include "readers/formulas.hpp"

namespace kiln {
namespace {

/// Whether every axis grows by a small whole factor, for which float32 picks the same pixels.
bool repeats_pixels(const Shape& from, const Shape& to) {
  constexpr std::int64_t kLargestFactor = 16;
  const Ints factors = axis_range(1, kLargestFactor + 1);
  return std::ranges::equal(from, to, [&](const Dim& before, const Dim& after) {
    return std::ranges::any_of(factors, [&](std::int64_t factor) { return before * factor == after; });
  });
}

Value float_size(Builder& b, const Dim& size) { return cast(b, dim_scalar(b, size), DType::kFloat32); }

/// Where each of `to` pixels lies among `from`.
Value source_positions(Builder& b, const Dim& from, const Dim& to, ResizeCoordinates coordinates) {
  const Value pixels = cast(b, counting(b, to), DType::kFloat32);
  const auto ratio = [&](const Dim& a, const Dim& c) { return divide(b, float_size(b, a), float_size(b, max(c, 1))); };
  if (coordinates == ResizeCoordinates::kAlignCorners) return mul(b, pixels, ratio(from - 1, to - 1));
  if (coordinates == ResizeCoordinates::kAsymmetric) return mul(b, pixels, ratio(from, to));
  const Value centres = mul(b, add(b, pixels, 0.5), ratio(from, to));
  return coordinates == ResizeCoordinates::kHalfPixel ? sub(b, centres, 0.5) : centres;
}

Value inside_axis(Builder& b, Value indices, const Dim& size) {
  return minimum(b, maximum(b, indices, 0.0), dim_scalar(b, size - 1));
}

/// Keys's kernel at a distance of up to 1, or with `is_far` of 1 to 2.
Value cubic_weight(Builder& b, Value distance, double a, bool is_far) {
  const auto times_distance = [&](Value x, double offset) { return add(b, mul(b, x, distance), offset); };
  if (is_far) return times_distance(times_distance(affine(b, distance, a, -5 * a), 8 * a), -4 * a);
  return times_distance(mul(b, affine(b, distance, a + 2, -a - 3), distance), 1);
}

Value cubic_along(Builder& b, Value x, int axis, const op::Resize& how) {
  constexpr double kTableSize = 1024;
  const Value position = source_positions(b, x.dim(axis), how.shape[axis], how.coordinates);
  const Value whole = unary(b, UnaryFn::kFloor, position);
  const Value fraction = mul(b, unary(b, UnaryFn::kRound, mul(b, sub(b, position, whole), kTableSize)), 1 / kTableSize);
  Values pixels, weights;
  for (const int tap : {-1, 0, 1, 2}) {
    const Value index = add(b, cast(b, whole, DType::kInt64), tap), inside = inside_axis(b, index, x.dim(axis));
    const Value distance = unary(b, UnaryFn::kAbs, sub(b, fraction, tap));
    const Value weight = cubic_weight(b, distance, how.cubic_a, tap == -1 || tap == 2);
    pixels.push_back(gather(b, x, inside, axis));
    weights.push_back(how.exclude_outside ? keep_where(b, equal_to(b, index, inside), weight, 0) : weight);
  }
  const Value total = sum_of(b, weights);
  for (std::size_t tap = 0; tap < pixels.size(); ++tap) {
    pixels[tap] = mul(b, pixels[tap], along_axis(b, divide(b, weights[tap], total), axis, x.rank()));
  }
  return sum_of(b, pixels);
}

}  // namespace

Value resize_nearest_by_ratio(Builder& b, Value x, const op::Resize& how) {
  const bool corners = how.coordinates == ResizeCoordinates::kAlignCorners;
  if (!corners && repeats_pixels(x.shape(), how.shape)) return b.add(how, {x});
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.dim(axis) == how.shape[axis]) continue;
    const Value position = source_positions(b, x.dim(axis), how.shape[axis], how.coordinates);
    const Value index = cast(b, corners ? round_half_away(b, position) : position, DType::kInt64);
    x = gather(b, x, inside_axis(b, index, x.dim(axis)), axis);
  }
  return x;
}

Value resize_cubic_by_table(Builder& b, Value x, const op::Resize& how) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.dim(axis) != how.shape[axis]) x = cubic_along(b, x, axis, how);
  }
  return x;
}

}  // namespace kiln
