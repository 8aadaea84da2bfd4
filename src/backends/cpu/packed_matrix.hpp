#pragma once

#include <optional>

#include "backends/cpu/kernel.hpp"
#include "backends/cpu/simd/packed_routines.hpp"

namespace kiln::cpu {

/// Weights of 16 bits or fewer, as the graph holds them.
struct NarrowWeights {
  /// Of an Unpack of constants, or of 16-bit floats that are cast to float32; else nothing. The result's rows are the
  /// columns of `value` if it is `transposed`.
  static std::optional<NarrowWeights> of(Value value, bool transposed);

  Index rows = 0, depth = 0, block = 0;
  int bits = 16;
  bool transposed = false;
  Tensor codes;
  std::optional<Tensor> scales, zeros;

  bool is_same_as(const NarrowWeights& other) const;
};

/// The sizes of `layout`, for panels of `cols` columns, from its other fields.
PackedLayout with_offsets(PackedLayout layout, Index cols);

/// Narrow weights in panels. Each of their rows is a column of a product's result, or an entry of a table.
class PackedMatrix {
 public:
  PackedMatrix(NarrowWeights weights, const Device& device);

  const NarrowWeights& weights() const { return weights_; }
  const PackedLayout& layout() const { return layout_; }
  Index panel_cols() const { return cols_; }
  Index panels() const { return ceil_div(weights_.rows, cols_); }
  const std::byte* panel(Index index) const { return memory_.get() + index * layout_.panel_bytes; }
  std::size_t bytes() const { return static_cast<std::size_t>(panels() * layout_.panel_bytes); }

  void pack(Device& device, WeightArena& arena, const std::function<void(const Tensor&)>& release);
  void decode_row(Index row, float* out) const;

 private:
  void pack_panel(const Routines& routines, Index panel);
  void pack_numbers(const Routines& routines, const Tensor& numbers, Stored stored, Index panel, Index offset);

  NarrowWeights weights_;
  Index cols_;
  PackedLayout layout_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace kiln::cpu
