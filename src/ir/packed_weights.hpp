// Which nodes keep an Unpack's weights packed.
#pragma once

#include "ir/graph.hpp"

namespace kiln {

/// Whether it is an Unpack of constants, and not empty.
bool is_packed_weight(Value value);

/// The matrix that `node` takes row by row: a MatMul's transposed right operand, or the table of a Gather. Else none.
Value matrix_read_by_rows(const Node& node);

/// That matrix, if it is a packed weight.
Value packed_weight_of(const Node& node);

/// Code `index` of a row.
inline int code_at(const std::uint8_t* row, std::int64_t index, int bits) {
  return row[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1);
}

}  // namespace kiln
