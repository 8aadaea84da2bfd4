// The setting `layer_precisions`.
#pragma once

#include <optional>

#include "ir/graph.hpp"
#include "kiln/config.hpp"

namespace kiln {

/// The precision that `layer_precisions` gives a node. A name beats a pattern and a pattern an op type; between the
/// source nodes of a fused layer, the widest precision wins.
std::optional<Precision> assigned_precision(const Node& node, const Config& config);

/// Refuses an entry that matches no node of the graph as it was read.
void check_layer_precisions(const Graph& graph, const Config& config);

/// The source's name for the layer that `node` is.
std::string layer_name(const Node& node);
/// The first few names, for a message.
std::string listed(std::vector<std::string> names);

}  // namespace kiln
