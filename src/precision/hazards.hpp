// Finds, from a graph alone, the float values that a 16-bit type would spoil.
#pragma once

#include <vector>

#include "ir/graph.hpp"
#include "precision/demands.hpp"

namespace kiln {

/// Each is stored in float32. From kSquare on, products read it so too.
enum class Hazard {
  kNone,
  kRange,   ///< An exponential, a sum, a norm, a tiny bound or what a Log reads.
  kSquare,  ///< A square, or a sum that a later Log or Div scales back.
  kExact,   ///< A size, a position, or what becomes an index or an angle.
  kHuge,    ///< May hold a number near or beyond the narrow type's range, as a mask does.
};

/// One entry for each value. `of_outputs` is what the graph around a subgraph asks of its outputs.
std::vector<Hazard> find_hazards(const Graph& graph, DType narrow, const std::vector<Demand>& of_outputs = {});

/// Whether operand `index` of a node has its first result's float type, whichever that is.
bool shares_result_type(const Node& node, std::size_t index);

/// The node's operand that input `index` of its `program_of` reads; none for a product's accumulators.
Value program_operand(const Node& node, int index);

bool is_wide_integer(DType dtype);

}  // namespace kiln
