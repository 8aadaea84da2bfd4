// Guesses how large a graph's tensors are from its constants alone, for where it cannot be run or would take too long.
#pragma once

#include <functional>
#include <vector>

#include "ir/graph.hpp"

namespace kiln {

/// By value; 1 where nothing suggests another size, and 0 for constants. `known` gives a magnitude, or else 0.
std::vector<double> estimate_magnitudes(const Graph& graph, const std::function<double(Value)>& known);

}  // namespace kiln
