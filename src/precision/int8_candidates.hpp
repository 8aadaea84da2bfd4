// Which products calibration makes INT8.
#pragma once

#include <vector>

#include "ir/graph.hpp"
#include "kiln/config.hpp"

namespace kiln {

/// The products that could be INT8 and that the settings want so. A stem of few channels is not worth it,
/// unless the model has nothing else.
std::vector<const Node*> int8_candidates(const Graph& graph, const Config& config);

/// The float products and attentions that `layer_precisions` wants in INT8, but that are none of the `candidates`.
std::vector<const Node*> unmet_int8_requests(const Graph& graph, const Config& config,
                                             const std::vector<const Node*>& candidates);

}  // namespace kiln
