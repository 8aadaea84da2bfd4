// Under `padding_mask`, tensors have a row for each real token, and only the data says how many those are. A GPU need
// not tell the host. Its steps are then bound as if there were no padding, and their kernels read how many rows to
// leave out at the end. Those rows hold anything, so no kernel may report a fault in them.
#pragma once

#include <optional>

#include "ir/graph.hpp"

namespace kiln {

/// The symbol that counts the rows left out, if the graph has one.
std::optional<Dim> skipped_rows_of(const Graph& graph);

bool depends_on_symbol(const Shape& shape, const Dim& symbol);

/// For a kernel that goes through `items` in the order of its `result`: how many of them each token has. Nothing
/// unless the result's outermost axis, and no other, loses the `skipped` rows.
std::optional<Dim> items_per_token(const Dim& items, const Shape& result, const std::optional<Dim>& skipped);

}  // namespace kiln
