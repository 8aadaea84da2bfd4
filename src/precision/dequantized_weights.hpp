#pragma once

#include "passes/passes.hpp"

namespace kiln {

/// Makes an Unpack of each Dequantize of an 8-bit matrix that a float MatMul or a Gather reads, if each of the rows
/// that they take has one scale. It would otherwise be folded into floats.
Graph pack_dequantized_weights(const Graph& graph, const PassContext& context);

}  // namespace kiln
