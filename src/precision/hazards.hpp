// Finds, from a graph alone, the float values that a 16-bit type would spoil.
#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace kiln {

enum class Hazard {
  kNone,
  kRange,  ///< A square, an exponential, a sum or a tiny bound: stored wide, but a product may round it.
  kExact,  ///< A size, a position or what becomes an index.
  kHuge,   ///< Holds a constant near or beyond the narrow type's range, such as a mask.
};

/// One entry for each value.
std::vector<Hazard> find_hazards(const Graph& graph, DType narrow);

/// Whether operand `index` of a node has its first result's float type, whichever that is.
bool shares_result_type(const Node& node, std::size_t index);

}  // namespace kiln
