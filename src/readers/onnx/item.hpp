#pragma once

#include <array>
#include <optional>
#include <vector>

#include "readers/packed_sequence.hpp"

namespace kiln::onnx {

/// What an ONNX name stands for: a tensor, a sequence, or nothing (an empty optional). Sequences and optionals exist
/// only while the model is read.
struct Item {
  Item() = default;
  Item(Value value) : tensor(value) {}                      // NOLINT(google-explicit-constructor)
  Item(PackedSequence items) : packed(std::move(items)) {}  // NOLINT(google-explicit-constructor)
  static Item sequence_of(Values values);

  bool is_sequence() const { return sequence || packed; }
  bool is_empty_list() const { return sequence && sequence->empty(); }
  /// Either form of a sequence, which must not be an empty list.
  PackedSequence as_packed(Builder& b) const { return packed ? *packed : pack(b, sequence.value()); }

  Value tensor;
  std::optional<Values> sequence;  ///< One whose length is known.
  std::optional<PackedSequence> packed;
  Shape absent_axes;  ///< Of a model's output whose rank varies: see ReadContext.
};
using Items = std::vector<Item>;

/// The tensors that the items are made of.
Values values_in(const Items& items);
/// The same items, made of the first of `values` instead.
Items with_values(Items items, const Values& values);
/// Refuses any item but a tensor.
Values as_tensors(const Items& items);

/// Whether one result of an If can stand for both.
bool can_merge(const Item& a, const Item& b);
/// Adds the If whose branches give these items, which `can_merge`, and returns its own.
Items merge_branches(Branches branches, std::array<Items, 2> results);

}  // namespace kiln::onnx
