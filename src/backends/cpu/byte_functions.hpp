// Quantised models spell an activation as many steps from bytes to bytes. These rewrites gather such steps into one
// Map of one tensor of bytes, which Pointwise runs as a table.
#pragma once

#include <optional>

#include "ir/builder.hpp"
#include "support/reporter.hpp"

namespace kiln::cpu {

/// Whether a product's epilogue makes bytes, and goes on with nothing but them and single numbers.
bool ends_in_byte_function(const Node& product);
/// The same product with new `operands`, and that end as a Map.
Value detach_byte_function(Builder& b, const Node& product, const std::vector<Value>& operands);

/// The byte_function_fusion pass. Empty if there is nothing to join.
std::optional<Graph> join_byte_functions(const Graph& graph, const Reporter& reporter);

}  // namespace kiln::cpu
