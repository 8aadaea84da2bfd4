// Integer tensors that only count positions, as exporters build them for masks and position tables.
#pragma once

#include <optional>

#include "ir/graph.hpp"

namespace kiln {

/// The element at (i, j, ...) is offset + i * strides[0] + j * strides[1] + ...
struct Positions {
  Dim offset;
  Shape strides;  ///< 0 on an axis of size 1.
};

/// `value`, broadcast to `shape`, in that form; nothing if it has none.
std::optional<Positions> as_positions(Value value, const Shape& shape);

}  // namespace kiln
