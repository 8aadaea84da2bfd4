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
    const TensorView* prologue_inputs = nullptr;
  };

  /// Must follow for a product that has one. `left` is what it makes.
  void bind_prologue(const Program& program, std::span<const TensorView> inputs, TensorView left);
  /// Makes the left operand readable, on all threads, and returns where it then is.
  const std::byte* stage(const std::byte* left, void* workspace) const;
  void run_all(const Operands& operands) const;
  /// Some rows of a Conv, on the calling thread.
  void run_rows(const Operands& operands, Index row, Index rows, int thread) const;

 private:
  /// Rows of one matrix, which are cut evenly into strips.
  struct Rows {
    Index matrix, first, count;
    bool are_prepared;  ///< In this thread's memory, by its last call.
  };

  /// Rows of the left operand that are evenly spaced, and where the first lies. Finding that out takes divisions.
  struct EvenRows {
    Index first = 0, end = 0, offset = 0;
  };

  void locate_left(const Product& product, const TensorView& left, std::vector<Slide> slides, Workspace& workspace);
  void find_live_taps(const std::vector<Slide>& slides);
  /// Lists the runs of `row`, without its padding, and returns for how many of `most` rows from there they hold.
  Index skip_padding(Index row, Index most, Index* runs) const;
  void divide_work();
  void multiply(const Operands& operands, const Rows& rows, Index first_panel, Index end_panel, int thread) const;
  void point_at_rows(Strip& strip, const std::byte* left, Index row, Index count, EvenRows& known) const;
  /// Brings a strip's rows into the form that the register tile reads: a prologue's results, balanced floats, or whole
  /// words of integers.
  void prepare(const Operands& operands, Strip& strip, const std::byte* left, const std::byte* matrix, Index row,
               Index count, std::byte* to) const;

  Device* device_;
  PanelLayout layout_;
  Epilogue epilogue_;
  std::optional<Staging> staging_;
  std::optional<Pointwise> prologue_;
  Operation widen_ = nullptr;  ///< What `prepare` does to integers.
  Grid left_rows_;
  const ExcessWeights* excess_;
  Ints runs_, word_offsets_;
  /// With padding that is skipped: for each position of one image, a bit for each tap that lies inside it.
  std::vector<std::uint64_t> live_taps_;
  Index left_offset_ = 0, group_stride_ = 0, run_words_ = 0;

  bool is_grouped_ = false;  ///< Matrices lie side by side in the output, rather than one below the other.
  bool has_large_output_ = false;
  Ints matrices_;  ///< For each group or batch entry, which packed matrix it uses.
  Index rows_ = 0, block_panels_ = 1, row_parts_ = 1, col_parts_ = 1;
  /// A thread keeps this many prepared rows while the blocks of weights pass over them; 0 if rows are read in place.
  Index held_rows_ = 0, prepared_stride_ = 0;
  Workspace::Part staged_, results_, prepared_, held_part_;
};

}  // namespace kiln::cpu
