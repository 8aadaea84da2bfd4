#pragma once

#include "backends/cpu/pointwise.hpp"

namespace kiln::cpu {

/// A product's epilogue, bound to its operands and cut in two. The head (scale, bias, residual, clamp, quantise) runs
/// in the kernel; the tail, which is everything else, runs on blocks of its results while they are in the cache.
class Epilogue {
 public:
  /// What the kernel's head can read and write beside floats. BF16 comes on top of bytes.
  enum class Reach { kFloats, kBytes, kBFloats };

  Epilogue() = default;
  /// `inputs[0]` only stands for the sums, which have the type `sums`.
  Epilogue(const Routines& routines, const Program& program, DType sums, std::span<const TensorView> inputs,
           const TensorView& output, Reach reach);

  /// Whether a kernel may write the output itself, rather than scratch memory that it hands to `finish`.
  bool is_direct() const { return !has_tail_ && (holds_sums_ || sources_.result.scales != 0 || sources_.narrows); }
  Index output_stride() const { return tail_.grid().stride(0) / 4; }
  float* output_at(const Addresses& addresses, Index row, Index col) const {
    return reinterpret_cast<float*>(addresses.output) + row * output_stride() + col;
  }

  /// The head without its addresses, which `place_head` fills in.
  const Head& head() const { return head_; }
  /// The same, marked if it is plain. That takes a look at each column.
  Head head(const Addresses& addresses) const;
  void place_head(Head& head, const Addresses& addresses, Index row, Index col) const;
  Head head_at(const Addresses& addresses, Index row, Index col) const {
    Head head = head_;
    place_head(head, addresses, row, col);
    return head;
  }
  /// Runs the tail on a block of the head's results, whose rows are `stride` elements apart.
  void finish(const Addresses& addresses, const Patch& patch, float* results, Index stride) const {
    const Slot first = {reinterpret_cast<std::byte*>(results), 4 * stride, 4};
    tail_.run(addresses, patch, &first);
  }

 private:
  class Matcher;
  /// Which inputs the head reads; 0 is none.
  struct EncodingSources {
    int scales = 0, zero = 0;
  };
  struct Sources {
    int offsets = 0, scales = 0, addends[2] = {}, late_bias = 0, residual_bytes = 0, narrow_residual = 0;
    bool narrows = false;
    EncodingSources to_bytes, from_bytes, residual, result;
  };

  Sources sources_;
  Head head_ = {};
  Pointwise tail_;
  bool has_tail_ = false, holds_sums_ = false;
};

}  // namespace kiln::cpu
