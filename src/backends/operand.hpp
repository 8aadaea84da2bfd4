#pragma once

#include <optional>
#include <vector>

#include "ir/graph.hpp"

namespace kiln {

/// Where a kernel finds a tensor: a strided window on the row-major buffer of some value. Offset and strides are in
/// elements. This is how reshapes, transposes, slices and concatenations come to cost nothing.
struct Operand {
  Value buffer;
  Dim offset;
  Shape shape, strides;

  DType dtype() const { return buffer.dtype(); }
  bool is_dense() const;
  /// Whether it is all of its buffer, in that buffer's shape.
  bool is_whole() const { return offset == 0 && shape == buffer.shape() && is_dense(); }
  /// Whether neighbours on the last axis are neighbours in memory.
  bool has_dense_rows() const;
  /// The same elements under another shape, if strides can express that.
  std::optional<Operand> reshaped(const Shape& to) const;
  Operand transposed(const Ints& perm) const;
  Operand sliced(const op::Slice& slice) const;
  /// `size` elements from `start` on one axis.
  Operand narrowed(int axis, const Dim& start, const Dim& size) const;
};

/// "%7 + 8 [2, 8] by [16, 1]", or "%7" for all of a buffer.
std::string to_string(const Operand& operand);

/// `operand` as [rows, channels] with dense rows, if its strides allow.
std::optional<Operand> as_matrix(const Operand& operand);

/// All of `value`'s own buffer: what a kernel writes.
Operand whole(Value value);

/// `value` as row-major elements, looking through reshapes. If a Transpose, Slice or Expand lies behind those, reading
/// this makes that node a copy of its own.
Operand dense(Value value);

/// `value` in place, looking through every Reshape, Transpose, Slice and Expand that strides can express. A stride may
/// be zero or negative. A kernel that finds the strides unsuitable asks for `dense` instead.
Operand strided(Value value);

/// The strides with which `view` broadcasts to `shape`: 0 on every axis that it lacks or has once.
Ints broadcast_strides(const TensorView& view, const Ints& shape);

}  // namespace kiln
