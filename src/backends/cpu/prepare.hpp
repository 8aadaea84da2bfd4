// Rewrites that bring a graph into the forms that the kernels take. Each is empty if it would change nothing.
#pragma once

#include <optional>

#include "ir/graph.hpp"
#include "kiln/config.hpp"

namespace kiln::cpu {

/// Computes and stores every 16-bit float tensor in float32, but for the graph's inputs, outputs and large weights.
/// Under `strict_types`, each result is still rounded to its own type's values. With `keeps_bfloats`, images that
/// go from one dense convolution to others stay in BF16.
std::optional<Graph> widen_halves(const Graph& graph, const Config& config, bool keeps_bfloats);

/// Spells out transposed convolutions, and reductions and normalisations over awkward axes, in quicker ops, and gathers
/// functions of bytes.
std::optional<Graph> simplify_for_kernels(const Graph& graph);

}  // namespace kiln::cpu
