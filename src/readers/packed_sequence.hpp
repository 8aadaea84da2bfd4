// A list of tensors whose length only the run knows, as two tensors. Its items have one type and rank.
#pragma once

#include <optional>
#include <vector>

#include "readers/subgraphs.hpp"

namespace kiln {

struct PackedSequence {
  /// For each axis of the items, the size that they all have, if one is known.
  using CommonSizes = std::vector<std::optional<Dim>>;

  Value elements;  ///< Those of all the items, end to end.
  Value table;     ///< int64 [length, 1 + rank]: each item's number of elements, and then its shape.
  CommonSizes common;

  const Dim& length() const { return table.dim(0); }
  int rank() const { return static_cast<int>(common.size()); }
  /// Keeps of `common` only what `other` has too.
  void keep_common(const CommonSizes& other);
  /// Keeps of `common` only what has a meaning outside a subgraph.
  void keep_common(const OuterSizes& outer);
};

/// There must be at least one item.
PackedSequence pack(Builder& b, const Values& items);
PackedSequence empty_like(Builder& b, DType dtype, const PackedSequence::CommonSizes& common);
/// The parts of `x` along `axis`. `lengths` is an int64 vector of theirs.
PackedSequence split_packed(Builder& b, Value x, int axis, Value lengths);
/// x[0], x[1] and so on.
PackedSequence unstack(Builder& b, Value x);

/// `position` is an int64 scalar, which counts from the end if it is negative.
Value item_at(Builder& b, const PackedSequence& sequence, Value position);
PackedSequence appended(Builder& b, PackedSequence front, const PackedSequence& back);
/// `count` items from `first` on.
PackedSequence subsequence(Builder& b, PackedSequence sequence, const Dim& first, const Dim& count);

Value concat_items(Builder& b, const PackedSequence& sequence, std::int64_t axis);
Value stack_items(Builder& b, const PackedSequence& sequence, std::int64_t axis);

}  // namespace kiln
