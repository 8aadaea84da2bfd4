#pragma once

#include <functional>
#include <optional>

#include "backends/fuser.hpp"

namespace kiln {

/// The concat_chaining pass: Concat(a, b, c) becomes Concat(ab, c) where the graph already has ab = Concat(a, b),
/// unless the device has an `objection` to either. That may be null.
std::optional<Graph> chain_concats(const Graph& graph, const Reporter& reporter,
                                   const std::function<Objection(const Node&)>& objection);

}  // namespace kiln
