// The setting `layer_precisions`.
#pragma once

#include <optional>

#include "ir/graph.hpp"
#include "kiln/config.hpp"

namespace kiln {

/// The precision that `layer_precisions` gives a node. A name beats a pattern and a pattern an op type; between the
/// source nodes of a fused layer, the widest precision wins.
std::optional<Precision> assigned_precision(const Node& node, const Config& config);

/// Whether it is INT8 or FP8.
bool is_quantized(Precision precision);
/// Whether `layer_precisions` gives the node a precision of 16 bits or more.
bool is_pinned_wide(const Node& node, const Config& config);
/// INT8 or FP8, if `config` asks for any layer in it.
std::optional<Precision> quantized_precision(const Config& config);
inline bool wants_quantization(const Config& config) { return quantized_precision(config).has_value(); }
inline bool wants_fp8(const Config& config) { return quantized_precision(config) == Precision::kFp8; }
/// "INT8" or "FP8", for a message.
std::string_view quantization_name(const Config& config);

/// Refuses an entry that matches no node of the graph as it was read, and a mixture of INT8 and FP8.
void check_layer_precisions(const Graph& graph, const Config& config);

/// The source's name for the layer that `node` is.
std::string layer_name(const Node& node);
/// The first few names, for a message.
std::string listed(std::vector<std::string> names);

}  // namespace kiln
