// Ops such as NonMaxSuppression select a number of elements that any rounding may change. What follows them cannot be
// compared element by element, so an error is measured on their operands instead.
#pragma once

#include <vector>

#include "ir/builder.hpp"

namespace kiln {

/// By node, whether it is such an op or depends on one.
std::vector<bool> follows_selection(const Graph& graph);

/// The graph, with those operands as further outputs.
Graph with_selection_operands(const Graph& graph, Evaluator evaluator);

}  // namespace kiln
