#include "passes/axes.hpp"

#include <algorithm>

#include "ir/compose.hpp"

namespace kiln {
namespace {

/// Completes an order of the long axes to a permutation that leaves each axis of size 1 where it is.
Ints with_unit_axes(Ints order, const Shape& shape) {
  for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1) order.insert(order.begin() + axis, axis);
  }
  return order;
}

}  // namespace

Ints long_axes(const Shape& shape) {
  Ints axes = axis_range(0, std::ssize(shape));
  std::erase_if(axes, [&](std::int64_t axis) { return shape[axis] == 1; });
  return axes;
}

bool moves_elements(const Shape& shape, const Ints& perm) {
  Ints order = perm;
  std::erase_if(order, [&](std::int64_t axis) { return shape[axis] == 1; });
  return !std::is_sorted(order.begin(), order.end());
}

Ints swap_last_axes(int rank) {
  Ints perm = axis_range(0, rank);
  std::swap(perm[rank - 1], perm[rank - 2]);
  return perm;
}

Shape padded_shape(Shape shape, int rank) {
  shape.insert(shape.begin(), static_cast<std::size_t>(rank) - shape.size(), Dim(1));
  return shape;
}

Value merged_transpose(Builder& b, Value x, Ints perm) {
  if (const auto* inner = x.as<op::Transpose>()) {
    perm = permute(inner->perm, perm);
    x = x.input(0);
  }
  return std::is_sorted(perm.begin(), perm.end()) ? x : b.add(op::Transpose{perm}, {x});
}

Value merged_reshape(Builder& b, Value x, const Shape& shape) {
  if (x.shape() != shape && x.as<op::Reshape>()) x = x.input(0);
  return x.shape() == shape ? x : b.add(op::Reshape{shape}, {x});
}

std::optional<std::vector<AxisGroup>> reshape_groups(const Shape& from, const Shape& to) {
  if (product(from) == 0) return std::nullopt;
  const Ints from_axes = long_axes(from), to_axes = long_axes(to);
  std::vector<AxisGroup> groups;
  for (std::size_t i = 0, j = 0; i < from_axes.size() || j < to_axes.size();) {
    AxisGroup& group = groups.emplace_back();
    Dim read = 1, written = 1;
    do {
      if (group.from.empty() || !exact_div(read, written)) {
        if (i == from_axes.size()) return std::nullopt;
        group.from.push_back(from_axes[i]);
        read = read * from[from_axes[i++]];
      } else {
        if (j == to_axes.size()) return std::nullopt;
        group.to.push_back(to_axes[j]);
        written = written * to[to_axes[j++]];
      }
    } while (read != written);
  }
  return groups;
}

Value reshape_under_transpose(Builder& b, Value transposed, const Shape& shape, bool may_copy) {
  auto groups = reshape_groups(transposed.shape(), shape);
  if (!groups || groups->empty()) return {};
  Value x = transposed.input(0);
  for (AxisGroup& group : *groups) group.from = permute(transposed.as<op::Transpose>()->perm, group.from);
  // Groups keep their order in memory, and whichever holds the channels stays last.
  const std::int64_t channels = long_axes(x.shape()).back();
  const auto place = [&](const AxisGroup& group) {
    const auto [first, last] = std::minmax_element(group.from.begin(), group.from.end());
    return *last == channels ? channels : *first;
  };
  std::sort(groups->begin(), groups->end(), [&](const auto& p, const auto& q) { return place(p) < place(q); });
  Ints before, after;
  for (const AxisGroup& group : *groups) {
    before.insert(before.end(), group.from.begin(), group.from.end());
    after.insert(after.end(), group.to.begin(), group.to.end());
  }
  if (!may_copy && !std::is_sorted(before.begin(), before.end())) return {};
  x = merged_transpose(b, x, with_unit_axes(before, x.shape()));
  after = with_unit_axes(after, shape);
  return merged_transpose(b, merged_reshape(b, x, permute(shape, after)), inverse_permutation(after));
}

}  // namespace kiln
