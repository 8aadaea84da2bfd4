// The shorthands that rearrange elements.
#include <algorithm>

#include "ir/compose.hpp"
#include "ir/limits.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// A bound of a Python slice as a position from `low` to `high`.
Dim clamped_position(const Dim& bound, const Dim& size, const Dim& low, const Dim& high) {
  constexpr std::int64_t kFar = (std::int64_t{1} << 31) - 1;  // Exporters write "to the end" as INT_MAX or more.
  if (bound.min() >= kFar) return high;
  if (bound.max() <= -kFar) return low;
  if (provably_less_equal(0, bound)) return min(bound, high);
  if (bound.max() < 0) return max(bound + size, low);
  // Read at run time, it may have either sign, and be huge.
  const Dim near = max(min(bound, kFar), -kFar);
  return max(min(near + size * max(min(-near, 1), 0), high), low);
}

/// An exporter writes a fixed batch size into each reshape. One that leads with it keeps the samples apart.
void restore_batch(const Builder& b, Value x, Shape& shape) {
  const auto& replaced = b.replaced_batch();
  if (!replaced || shape.empty() || shape[0] != replaced->first || !is_static(shape)) return;
  if (x.rank() > 0 && x.dim(0) == replaced->second) shape[0] = replaced->second;
}

op::Slice whole_slice(Value x) { return {Shape(x.shape().size()), x.shape(), Ints(x.shape().size(), 1)}; }

}  // namespace

int normalize_axis(std::int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) refuse("axis {} is out of range for a tensor of rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Ints normalize_axes(const Ints& axes, int rank) {
  Ints result;
  for (const std::int64_t axis : axes) result.push_back(normalize_axis(axis, rank));
  std::sort(result.begin(), result.end());
  result.erase(std::unique(result.begin(), result.end()), result.end());
  return result;
}

Ints axis_range(std::int64_t first, std::int64_t last) {
  if (last > first + kMaxResults) refuse("a tensor has {} axes, and the limit is {}", last, kMaxRank);
  Ints axes;
  for (; first < last; ++first) axes.push_back(first);
  return axes;
}

Ints inverse_permutation(const Ints& perm) {
  Ints inverse(perm.size());
  for (std::int64_t i = 0; i < std::ssize(perm); ++i)
    inverse[normalize_axis(perm[i], static_cast<int>(perm.size()))] = i;
  return inverse;
}

Value reshape(Builder& b, Value x, Shape shape) {
  restore_batch(b, x, shape);
  return b.add(op::Reshape{std::move(shape)}, {x});
}

Value reshape_inferred(Builder& b, Value x, Shape shape) {
  restore_batch(b, x, shape);
  const auto open = std::find(shape.begin(), shape.end(), -1);
  if (open != shape.end()) {
    *open = 1;
    // Cancelling equal sizes first keeps the answer right where one of them is 0.
    Shape have = x.shape(), others;
    for (const Dim& dim : shape) {
      const auto same = std::find(have.begin(), have.end(), dim);
      same == have.end() ? others.push_back(dim) : void(have.erase(same));
    }
    *open = floor_div(product(have), product(others));
  }
  return reshape(b, x, std::move(shape));
}

Value squeeze(Builder& b, Value x, const Ints& axes) {
  Shape shape = x.shape();
  const Ints sorted = normalize_axes(axes, x.rank());
  for (auto axis = sorted.rbegin(); axis != sorted.rend(); ++axis) {
    b.require(shape[*axis], Relation::kEqual, 1, "only an axis of size 1 can be squeezed");
    shape.erase(shape.begin() + *axis);
  }
  return reshape(b, x, std::move(shape));
}

Value unsqueeze(Builder& b, Value x, const Ints& axes) {
  const Ints sorted = normalize_axes(axes, x.rank() + static_cast<int>(axes.size()));
  if (sorted.size() != axes.size()) refuse("the axes {} repeat", to_string(axes));
  Shape shape = x.shape();
  for (const std::int64_t axis : sorted) shape.insert(shape.begin() + axis, 1);
  return reshape(b, x, std::move(shape));
}

Value flatten(Builder& b, Value x, int axis) {
  const auto rows = static_cast<std::size_t>(axis == x.rank() ? axis : normalize_axis(axis, x.rank()));
  const std::span<const Dim> shape = x.shape();
  return reshape(b, x, {product(shape.first(rows)), product(shape.subspan(rows))});
}

Value along_axis(Builder& b, Value vector, std::int64_t axis, int rank) {
  Shape shape(static_cast<std::size_t>(rank - normalize_axis(axis, rank)), 1);
  shape[0] = product(vector.shape());
  return reshape(b, vector, std::move(shape));
}

Value transpose(Builder& b, Value x, Ints perm) {
  for (std::int64_t& axis : perm) axis = normalize_axis(axis, x.rank());
  return b.add(op::Transpose{std::move(perm)}, {x});
}

Value move_axis(Builder& b, Value x, std::int64_t from, std::int64_t to) {
  Ints perm = axis_range(0, x.rank());
  const int moved = normalize_axis(from, x.rank());
  perm.erase(perm.begin() + moved);
  perm.insert(perm.begin() + normalize_axis(to, x.rank()), moved);
  return transpose(b, x, std::move(perm));
}

Value to_channels_last(Builder& b, Value x) { return move_axis(b, x, 1, -1); }
Value to_channels_first(Builder& b, Value x) { return move_axis(b, x, -1, 1); }

Value expand(Builder& b, Value x, const Shape& shape) {
  const Shape both[] = {x.shape(), shape};
  return b.add(op::Expand{b.broadcast_shapes(both)}, {x});
}

Value tile(Builder& b, Value x, const Shape& repeats) {
  if (std::ssize(repeats) != x.rank()) refuse("{} repeats do not fit a tensor of rank {}", repeats.size(), x.rank());
  Shape before, after, result;
  for (int i = 0; i < x.rank(); ++i) {
    if (repeats[i] != 1) before.emplace_back(1), after.push_back(repeats[i]);
    if (x.dim(i) != 1) before.push_back(x.dim(i)), after.push_back(x.dim(i));
    result.push_back(repeats[i] * x.dim(i));
  }
  return result == x.shape() ? x : reshape(b, b.add(op::Expand{after}, {reshape(b, x, before)}), result);
}

Value narrow(Builder& b, Value x, std::int64_t axis, const Dim& start, const Dim& size) {
  op::Slice part = whole_slice(x);
  const int d = normalize_axis(axis, x.rank());
  part.starts[d] = start;
  part.sizes[d] = size;
  return b.add(part, {x});
}

Value slice(Builder& b, Value x, std::int64_t axis, const std::optional<Dim>& start, const std::optional<Dim>& stop,
            std::int64_t step) {
  if (step == 0) refuse("a slice's step is zero");
  constexpr std::int64_t kLongest = kMaxWindow + 1;
  step = std::clamp(step, -kLongest, kLongest);
  const int d = normalize_axis(axis, x.rank());
  const Dim size = x.dim(d), low = step > 0 ? 0 : -1, high = size + low;
  const Dim first = start ? clamped_position(*start, size, low, high) : step > 0 ? low : high;
  const Dim last = stop ? clamped_position(*stop, size, low, high) : step > 0 ? high : low;
  op::Slice part = whole_slice(x);
  part.starts[d] = first;
  part.sizes[d] = ceil_div(max(step > 0 ? last - first : first - last, 0), Dim(std::abs(step)));
  part.steps[d] = part.sizes[d].max() <= 1 ? 1 : step;
  return b.add(part, {x});
}

std::vector<Value> split(Builder& b, Value x, std::int64_t axis, const Shape& sizes) {
  if (std::ssize(sizes) > kMaxResults) refuse("it splits into {} parts; the limit is {}", sizes.size(), kMaxResults);
  std::vector<Value> parts;
  Dim start = 0;
  for (const Dim& size : sizes) {
    parts.push_back(narrow(b, x, axis, start, size));
    start = start + size;
  }
  b.require(start, Relation::kEqual, x.dim(axis), "the parts of a split must add up to the axis");
  return parts;
}

Value concat(Builder& b, std::vector<Value> parts, std::int64_t axis) {
  if (parts.empty()) refuse("there is nothing to concatenate");
  const int d = normalize_axis(axis, parts[0].rank());
  return b.add(op::Concat{d}, std::move(parts));
}

Value stack(Builder& b, std::vector<Value> parts, std::int64_t axis) {
  for (Value& part : parts) part = unsqueeze(b, part, {axis});
  return concat(b, std::move(parts), axis);
}

Value gather(Builder& b, Value data, Value indices, std::int64_t axis) {
  const int d = normalize_axis(axis, data.rank());
  // One known index is a slice, which kernels read in place.
  if (const auto index = indices.scalar();
      index && is_integer(indices.dtype()) && indices.rank() <= 1 && std::abs(*index) < 1e15) {
    const auto at = static_cast<std::int64_t>(*index);
    const Value part = narrow(b, data, d, at < 0 ? data.dim(d) + at : at, 1);
    return indices.rank() == 0 ? squeeze(b, part, {d}) : part;
  }
  return b.add(op::Gather{d}, {data, indices});
}

Value gather_forward(Builder& b, Value data, Value indices, std::int64_t axis) {
  if (indices.scalar() >= 0) return gather(b, data, indices, axis);
  return b.add(op::Gather{.axis = normalize_axis(axis, data.rank()), .from_end = false}, {data, indices});
}

Value forward_only(Builder& b, Value indices) {
  const auto known = b.known_value(indices);
  if (known && std::ranges::none_of(known->to_ints(), [](std::int64_t index) { return index < 0; })) return indices;
  return where(b, less_than(b, indices, 0.0), scalar(b, indices.dtype(), INT32_MIN), indices);
}

}  // namespace kiln
