#pragma once

#include "backends/cpu/pointwise.hpp"

namespace kiln::cpu {

/// A product's epilogue, bound to its operands and cut in two. The head (scale, bias, residual, clamp) runs in the
/// kernel's registers; the tail, which is everything else, runs on blocks of its results while they are in the cache.
class Epilogue {
 public:
  Epilogue() = default;
  /// `inputs[0]` only stands for the sums, which have the type `sums`.
  Epilogue(const Routines& routines, const Program& program, DType sums, std::span<const TensorView> inputs,
           const TensorView& output);

  /// Whether a kernel may write the output itself, rather than scratch memory that it hands to `finish`.
  bool is_direct() const { return !has_tail_ && holds_sums_; }
  /// Whether the output has even rows of dense 32-bit elements, so that it can serve as the scratch memory.
  bool holds_sums() const { return holds_sums_; }
  Index output_stride() const { return tail_.grid().stride(0) / 4; }
  float* output_at(const Addresses& addresses, Index row, Index col) const {
    return reinterpret_cast<float*>(addresses.output) + row * output_stride() + col;
  }

  Head head_at(const Addresses& addresses, Index row, Index col) const;
  /// Runs the tail on a block of the head's results, whose rows are `stride` elements apart.
  void finish(const Addresses& addresses, const Region& region, float* results, Index stride) const {
    const Slot first = {reinterpret_cast<std::byte*>(results), 4 * stride, 4};
    tail_.run(addresses, region, &first);
  }

 private:
  /// Returns the last instruction that the head covers.
  int take_head(const Program& program, int sums, const Grid& grid, std::span<const DType> inputs);

  // Which inputs the head reads; 0 is none.
  int offsets_ = 0, scales_ = 0, addends_[2] = {};
  Head head_ = {};
  Pointwise tail_;
  bool has_tail_ = false, holds_sums_ = false;
};

}  // namespace kiln::cpu
