#pragma once

#include "backends/cpu/bound_product.hpp"

namespace kiln::cpu {

/// A product on the vector units. No sum is ever split between threads, so the thread count does not change the result.
class Gemm : public BoundProduct {
 public:
  /// With `by_rows`, it will be run through `run_rows`.
  Gemm(Device& device, const Product& product, std::span<const TensorView> inputs, const Ints& right_shape,
       const TensorView& output, const Bindings& symbols, Workspace& workspace, bool by_rows = false);

  void run_all(const Operands& operands) const;
  /// Some rows of a Conv, on the calling thread.
  void run_rows(const Operands& operands, Index row, Index rows, int thread) const;

 private:
  /// Rows of one matrix, which are cut evenly into strips.
  struct Rows {
    Index matrix, first, count;
    bool are_prepared;  ///< In this thread's memory, by its last call.
  };

  /// Lists the runs of `row`, without its padding, and returns for how many of `most` rows from there they hold.
  Index skip_padding(Index row, Index most, Index* runs) const;
  void divide_work();
  void multiply(const Operands& operands, const Rows& rows, Index first_panel, Index end_panel, int thread) const;
  /// Brings a strip's rows into the form that the register tile reads: a prologue's results, balanced floats, or whole
  /// words of integers.
  void prepare(const Operands& operands, Strip& strip, const std::byte* left, const std::byte* matrix, Index row,
               Index count, std::byte* to) const;

  const ExcessWeights* excess_;
  Ints word_offsets_;
  bool has_large_output_ = false;
  Index block_panels_ = 1, row_parts_ = 1, col_parts_ = 1;
  /// A thread keeps this many prepared rows while the blocks of weights pass over them; 0 if rows are read in place.
  Index held_rows_ = 0, prepared_stride_ = 0;
  Workspace::Part results_, prepared_, held_part_;
};

}  // namespace kiln::cpu
