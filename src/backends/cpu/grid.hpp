#pragma once

#include <vector>

#include "backends/cpu/simd/routines.hpp"
#include "kiln/tensor.hpp"

namespace kiln::cpu {

/// Strided tensors of one shape, seen as numbered rows of columns. Strides are in bytes.
class Grid {
 public:
  Grid() = default;
  /// The last axis is the columns, and rows are numbered in row-major order.
  Grid(const Ints& shape, const std::vector<Ints>& strides);
  /// For work that may go in any order: picks the rows and columns that suit memory, the first tensor's above all.
  static Grid reordered(const Ints& shape, const std::vector<Ints>& strides);

  Index rows() const { return rows_; }
  Index cols() const { return cols_; }
  /// How many rows from `row` on lie `stride` apart in every tensor.
  Index even_rows(Index row) const { return sizes_.size() == 1 ? rows_ - row : sizes_.back() - row % sizes_.back(); }
  Index stride(std::size_t tensor) const { return tensors_[tensor].strides.back(); }
  Index step(std::size_t tensor) const { return tensors_[tensor].step; }
  /// Whether all of a tensor's rows lie `stride` apart.
  bool is_even(std::size_t tensor) const { return tensors_[tensor].even; }

  Index offset(std::size_t tensor, Index row) const {
    const Layout& layout = tensors_[tensor];
    if (layout.even) return row * layout.strides.back();
    Index total = 0;
    for (std::size_t axis = sizes_.size() - 1; axis > 0; row /= sizes_[axis--]) {
      total += row % sizes_[axis] * layout.strides[axis];
    }
    return total + row * layout.strides[0];
  }

 private:
  struct Layout {
    Ints strides;
    Index step = 0;
    bool even = true;
  };

  Ints sizes_;
  std::vector<Layout> tensors_;
  Index rows_ = 0, cols_ = 0;
};

/// The strides in bytes with which `view` broadcasts to `shape`.
Ints byte_strides(const TensorView& view, const Ints& shape);

}  // namespace kiln::cpu
