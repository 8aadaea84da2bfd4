#pragma once

#include <optional>

#include "ir/graph.hpp"

namespace kiln::cuda {

/// Tensor cores read 8-bit matrices only along K, so a product's right operand is turned first, where that pays.
/// Gives nothing if no product needs it.
std::optional<Graph> turn_integer_operands(const Graph& graph);

}  // namespace kiln::cuda
