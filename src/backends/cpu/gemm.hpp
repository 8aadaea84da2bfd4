#pragma once

#include "backends/cpu/staging.hpp"

namespace kiln::cpu {

/// A MatMul or a direct convolution of any rank, bound to its shapes. Each output position is a row of the left
/// matrix, gathered by pointer. No sum is ever split between threads, so the thread count does not change the result.
class Gemm {
 public:
  /// `inputs` are the product's; `right_shape` is that of Product::right.
  /// With `by_rows`, it will be run through `run_rows`.
  Gemm(Device& device, const Product& product, std::span<const TensorView> inputs, const Ints& right_shape,
       const TensorView& output, const Bindings& symbols, Workspace& workspace, bool by_rows = false);

  struct Operands {
    const std::byte* left;  ///< From `stage`.
    const std::byte* panels;
    Addresses addresses;
    void* workspace;
  };

  /// Makes the left operand readable, on all threads, and returns where it then is.
  const std::byte* stage(const std::byte* left, void* workspace) const;
  void run_all(const Operands& operands) const;
  /// Some rows of a Conv, on the calling thread.
  void run_rows(const Operands& operands, Index row, Index rows, int thread) const;

 private:
  /// One matrix's strips `first` up to `end`, of the `strips` that `rows` rows from `row` are evenly cut into.
  struct Rows {
    Index matrix, row, rows, strips, first, end;
  };

  void locate_left(const Product& product, const TensorView& left, std::vector<Slide> slides, Workspace& workspace);
  void divide_work();
  Strip empty_strip() const;
  /// Where a paired product keeps the balanced row that is `index` rows into its buffer.
  float* balanced_row(void* workspace, int thread, Index index) const;
  void balance(const Operands& operands, Strip& strip, Index row, Index count, float* to) const;
  void multiply(const Operands& operands, const Rows& rows, Index first_panel, Index end_panel, int thread) const;
  void point_at_rows(Strip& strip, const std::byte* left, Index row, Index count, std::byte* widened) const;

  Device* device_;
  PanelLayout layout_;
  Epilogue epilogue_;
  std::optional<Staging> staging_;
  Operation widen_ = nullptr;  ///< Converts each strip just before it is multiplied.
  Grid left_rows_;
  Ints runs_;
  Index left_offset_ = 0, group_stride_ = 0, run_words_ = 0;

  bool is_grouped_ = false;  ///< Matrices lie side by side in the output, rather than one below the other.
  Ints matrices_;            ///< For each group or batch entry, which packed matrix it uses.
  Index rows_ = 0, block_panels_ = 1, row_parts_ = 1, col_parts_ = 1;
  bool by_columns_ = false;
  /// Balanced rows are made once for all threads, or else by each for this many rows at a time.
  bool shares_balanced_ = false;
  Index held_rows_ = 0, balanced_stride_ = 0;
  Workspace::Part balanced_, staged_, results_, widened_;
};

}  // namespace kiln::cpu
