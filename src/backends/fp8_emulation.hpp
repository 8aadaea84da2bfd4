// FP8 for a device that has no such products.
#pragma once

#include <optional>

#include "ir/graph.hpp"

namespace kiln {

bool is_fp8_product(const Node* node);

/// Holds each FP8 tensor in float16, which has all its values, and rounds to them by float32 arithmetic. The results
/// are the same but for the sign of a zero. Gives nothing if the graph has no FP8 product.
std::optional<Graph> emulate_fp8(const Graph& graph);

}  // namespace kiln
