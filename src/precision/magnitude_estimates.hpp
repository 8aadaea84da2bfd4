// Guesses how large a graph's tensors are from its constants alone, for where it cannot be run or would take too long.
#pragma once

#include <functional>
#include <vector>

#include "ir/graph.hpp"

namespace kiln {

/// For `kFaintInputs`, a custom op, an If or a Loop may pass on its smallest operand, and a tiny divisor is a norm.
enum class Purpose { kUsualInputs, kFaintInputs };

/// By value; 1 where nothing suggests another size, and 0 for constants. `known` gives a magnitude, or else 0.
std::vector<double> estimate_magnitudes(const Graph& graph, const std::function<double(Value)>& known,
                                        Purpose purpose = Purpose::kUsualInputs);

}  // namespace kiln
