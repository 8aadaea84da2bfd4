// Lets an encoder skip its padding: the layers that work token by token run on the real tokens alone, side by side.
#pragma once

#include <cstddef>
#include <optional>

#include "passes/skipped_positions.hpp"

namespace kiln {

/// Input `mask` is [batch, length], and zero where a position is padding. The other nodes see zeros at the skipped
/// positions of what was packed, and attention sees no key there. Outputs that were packed are zero at all padding.
/// Empty if no layer could be packed.
std::optional<Graph> pack_tokens(const Graph& graph, std::size_t mask, Skipping skipping, Evaluator evaluator);

}  // namespace kiln
