// Proofs that a graph treats each row of a batch by itself. What is not proved counts as mixing rows.
#pragma once

#include <string>

#include "ir/graph.hpp"

namespace kiln {

/// For a model that was exported at one batch size and read for the symbol `batch`: refuses it, naming the node, unless
/// every node provably treats each sample by itself.
void require_independent_samples(const Graph& graph, const Dim& batch);

/// See `Engine::batching_problem`.
std::string batching_problem(const Graph& graph);

}  // namespace kiln
