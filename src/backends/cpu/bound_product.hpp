#pragma once

#include "backends/cpu/staging.hpp"

namespace kiln::cpu {

/// A MatMul or a direct convolution of any rank, bound to its shapes: where its operands lie. Each output position is a
/// row of the left matrix, made of runs at fixed offsets from a pointer.
class BoundProduct {
 public:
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

 protected:
  /// `inputs` are the product's; `right_shape` is that of Product::right.
  BoundProduct(Device& device, const Product& product, std::span<const TensorView> inputs, const Ints& right_shape,
               const TensorView& output, const Bindings& symbols, Workspace& workspace);

  /// Rows of the left operand that are evenly spaced, and where the first lies. Finding that out takes divisions.
  struct EvenRows {
    Index first = 0, end = 0, offset = 0;
  };

  /// Where one group or batch entry starts.
  struct Matrix {
    const std::byte *left, *panels;
    Index row, col;  ///< In the output.
  };

  Matrix matrix_at(const Operands& operands, Index matrix) const;
  void point_at_rows(const std::byte** pointers, const std::byte* left, Index row, Index count, EvenRows& known) const;

  Device* device_;
  PanelLayout layout_;
  Epilogue epilogue_;
  std::optional<Pointwise> prologue_;
  Index prologue_stride_ = 0;  ///< Between the rows that it makes.
  Operation widen_ = nullptr;  ///< What turns rows of integers into whole words, where no staging has.
  Grid left_rows_;
  Ints runs_;
  Index run_words_ = 0;
  /// With padding that is skipped: for each position of one image, a bit for each tap that lies inside it.
  std::vector<std::uint64_t> live_taps_;
  Ints matrices_;   ///< For each group or batch entry, which packed matrix it uses.
  Index rows_ = 0;  ///< Of each of those.

 private:
  void locate_left(const Product& product, const TensorView& left, std::vector<Slide> slides, Workspace& workspace);
  void find_live_taps(const std::vector<Slide>& slides);

  std::optional<Staging> staging_;
  Workspace::Part staged_;
  Index left_offset_ = 0, group_stride_ = 0;
  bool is_grouped_ = false;  ///< Matrices lie side by side in the output, rather than one below the other.
};

}  // namespace kiln::cpu
