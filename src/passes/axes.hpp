// How axes travel through transposes and reshapes.
#pragma once

#include <optional>
#include <vector>

#include "ir/builder.hpp"

namespace kiln {

/// Element i of the result is `items[perm[i]]`.
template <class T>
std::vector<T> permute(const std::vector<T>& items, const Ints& perm) {
  std::vector<T> result;
  for (const std::int64_t axis : perm) result.push_back(items[static_cast<std::size_t>(axis)]);
  return result;
}

/// The axes whose size is not 1.
Ints long_axes(const Shape& shape);
/// Whether transposing a tensor of this shape changes the order of its elements.
bool moves_elements(const Shape& shape, const Ints& perm);
/// The permutation that swaps the last two axes.
Ints swap_last_axes(int rank);
/// `shape` with leading axes of size 1, up to `rank`.
Shape padded_shape(Shape shape, int rank);

/// A Transpose or Reshape, merged with one of its kind that made `x`. One that changes nothing gives no node.
Value merged_transpose(Builder& b, Value x, Ints perm);
Value merged_reshape(Builder& b, Value x, const Shape& shape);

/// Axes on the two sides of a reshape that span the same elements. Axes of size 1 are in no group.
struct AxisGroup {
  Ints from, to;
};
/// The finest such groups; nothing if algebra cannot show them.
std::optional<std::vector<AxisGroup>> reshape_groups(const Shape& from, const Shape& to);

/// Reshape(`transposed`) as a Transpose of a Reshape. If the axes to be merged are not neighbours in memory, that
/// takes a further Transpose first, or without `may_copy` gives none.
Value reshape_under_transpose(Builder& b, Value transposed, const Shape& shape, bool may_copy);

}  // namespace kiln
