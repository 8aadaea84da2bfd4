// Which products calibration makes INT8 or FP8.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.hpp"
#include "kiln/config.hpp"

namespace kiln {

/// The products that could be quantised and that the settings want so. A stem of few channels is not worth it, nor is a
/// grouped convolution in FP8, unless the model has nothing else.
std::vector<const Node*> quantization_candidates(const Graph& graph, const Config& config);

/// The names of layers that a user would expect to be quantised, but that are none of the candidates.
struct LeftWide {
  std::vector<std::string> too_deep;
  std::vector<std::string> requested;  ///< The others that `layer_precisions` asks for.
};
LeftWide layers_left_wide(const Graph& graph, const Config& config, const std::vector<const Node*>& candidates);

}  // namespace kiln
