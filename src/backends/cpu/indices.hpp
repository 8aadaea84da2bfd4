#pragma once

#include "backends/cpu/kernel.hpp"
#include "support/format.hpp"

namespace kiln::cpu {

/// Positions on an axis of `size`, checked, and counted from its start.
class Indices {
 public:
  Indices(const TensorView& view, Index count, Index size, int axis, bool from_end = true) : view_(view), size_(size) {
    const Index lowest = from_end ? -size : 0;
    for (Index i = 0; i < count; ++i) {
      if (raw(i) < lowest || raw(i) >= size)
        refuse("index {} is out of range for axis {}, of size {}", raw(i), axis, size);
    }
  }
  Index operator[](Index i) const { return raw(i) < 0 ? raw(i) + size_ : raw(i); }

 private:
  Index raw(Index i) const { return view_.dtype == DType::kInt64 ? view_.as<Index>()[i] : view_.as<std::int32_t>()[i]; }

  const TensorView& view_;
  Index size_;
};

}  // namespace kiln::cpu
