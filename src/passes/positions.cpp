#include "passes/positions.hpp"

#include <algorithm>

#include "passes/axes.hpp"
#include "passes/match.hpp"

namespace kiln {
namespace {

/// Longer literals are data, and larger numbers might overflow as sizes.
constexpr std::int64_t kMostCountedPositions = 1 << 20;

std::optional<Positions> positions_within(Value value, const Shape& shape, int depth);

bool is_uniform(const Positions& positions) { return positions.strides == Shape(positions.strides.size(), 0); }

std::optional<Positions> literal_positions(Value value) {
  const Tensor& data = *value.constant();
  const auto axis = std::find(data.shape().begin(), data.shape().end(), data.size());
  if (value.is_weight() || data.size() == 0 || data.size() > kMostCountedPositions) return std::nullopt;
  const Ints numbers = data.to_ints();
  if (numbers[0] < -kMostCountedPositions || numbers[0] > kMostCountedPositions) return std::nullopt;
  Positions positions{numbers[0], Shape(data.shape().size(), 0)};
  if (data.size() == 1) return positions;
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    if (axis == data.shape().end() || numbers[i] != numbers[0] + static_cast<std::int64_t>(i)) return std::nullopt;
  }
  positions.strides[axis - data.shape().begin()] = 1;
  return positions;
}

std::optional<Positions> combined_positions(Value value, int depth) {
  auto p = positions_within(value.input(0), value.shape(), depth);
  auto q = p ? positions_within(value.input(1), value.shape(), depth) : std::nullopt;
  if (!q) return std::nullopt;
  const bool scales = is(value, BinaryFn::kMul);
  if (scales && !is_uniform(*q)) std::swap(p, q);
  if (scales ? !is_uniform(*q) : !is(value, BinaryFn::kAdd) && !is(value, BinaryFn::kSub)) return std::nullopt;
  const auto apply = [&](const Dim& x, const Dim& y) {
    return scales ? x * q->offset : is(value, BinaryFn::kAdd) ? x + y : x - y;
  };
  Positions result{apply(p->offset, q->offset), {}};
  for (std::size_t i = 0; i < p->strides.size(); ++i) result.strides.push_back(apply(p->strides[i], q->strides[i]));
  return result;
}

std::optional<Positions> own_positions(Value value, int depth) {
  if (depth == 0 || (value.dtype() != DType::kInt64 && value.dtype() != DType::kInt32)) return std::nullopt;
  if (value.as<op::Iota>()) return Positions{0, {1}};
  if (value.constant()) return literal_positions(value);
  if (const auto* dims = value.as<op::Dims>(); dims && dims->values.size() == 1) {
    return Positions{dims->values[0], Shape(value.shape().size(), 0)};
  }
  if (value.as<op::Binary>()) return combined_positions(value, depth - 1);
  if (value.as<op::Cast>() || value.as<op::Expand>()) return positions_within(value.input(0), value.shape(), depth - 1);
  if (!value.as<op::Slice>() && !value.as<op::Reshape>()) return std::nullopt;
  const Value source = value.input(0);
  const auto inner = positions_within(source, source.shape(), depth - 1);
  if (!inner) return std::nullopt;
  Positions result{inner->offset, Shape(value.shape().size(), 0)};
  if (const auto* slice = value.as<op::Slice>()) {
    for (std::size_t i = 0; i < slice->steps.size(); ++i) {
      result.offset = result.offset + inner->strides[i] * slice->starts[i];
      result.strides[i] = inner->strides[i] * slice->steps[i];
    }
    return result;
  }
  const Ints from = long_axes(source.shape()), to = long_axes(value.shape());
  if (permute(source.shape(), from) != permute(value.shape(), to)) return std::nullopt;
  for (std::size_t i = 0; i < from.size(); ++i) result.strides[to[i]] = inner->strides[from[i]];
  return result;
}

std::optional<Positions> positions_within(Value value, const Shape& shape, int depth) {
  const auto own = own_positions(value, depth);
  if (!own || value.rank() > std::ssize(shape)) return std::nullopt;
  Positions result{own->offset, Shape(shape.size(), 0)};
  for (int axis = -value.rank(); axis < 0; ++axis) {
    if (value.dim(axis) == 1 || own->strides.end()[axis] == 0) continue;
    // A size that is not provably the same may be 1 in a run, and then broadcasts.
    if (value.dim(axis) != shape.end()[axis]) return std::nullopt;
    result.strides.end()[axis] = own->strides.end()[axis];
  }
  return result;
}

}  // namespace

std::optional<Positions> as_positions(Value value, const Shape& shape) { return positions_within(value, shape, 10); }

}  // namespace kiln
