// Decides in which type each tensor is stored and each layer computes.
#pragma once

#include "ir/graph.hpp"
#include "kiln/config.hpp"
#include "passes/passes.hpp"

namespace kiln {

/// Stores the activations and product weights of an optimised graph in the float type that `config` asks for, narrower
/// or wider than the model's, but for those that rule says must stay float32. Inputs and outputs keep their types.
Graph narrow_floats(const Graph& graph, const Config& config, const PassContext& context);

}  // namespace kiln
