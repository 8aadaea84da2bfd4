// What a graph does with the elements of one input, which tells what ids may be made up for it.
#pragma once

#include <cstdint>

#include "ir/graph.hpp"

namespace kiln {

struct IdUses {
  /// Ids below this are in range of every table that the input indexes; 0 if it indexes none.
  std::int64_t table_rows = 0;
  /// The same for each position on the last axis, if these index tables of their own.
  Ints column_rows = {};
  /// It is a divisor of integers.
  bool divides = false;
};

IdUses find_id_uses(const Graph& graph, Value input);

}  // namespace kiln
