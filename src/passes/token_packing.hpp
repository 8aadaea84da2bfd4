// Lets an encoder skip its padding: the layers that work token by token run on the real tokens alone, side by side.
#pragma once

#include <cstddef>
#include <optional>

#include "ir/builder.hpp"

namespace kiln {

/// Input `mask` is [batch, length], and zero where a position is padding. The other nodes, and the outputs, see zeros
/// at those positions of what was packed, and attention sees no padded key. Empty if no layer could be packed.
std::optional<Graph> pack_tokens(const Graph& graph, std::size_t mask, Evaluator evaluator);

}  // namespace kiln
