// Which of a graph's nodes become engines.
#pragma once

#include <string>
#include <vector>

#include "plugins/onnxruntime/subgraph.hpp"

namespace kiln::ort {

/// The largest sets of nodes that Tensorkiln reads and that can each run as one node. Logs why others are left.
std::vector<Subgraph> claim_nodes(Ort::ConstGraph graph, const std::vector<std::string>& model_inputs,
                                  const Options& options);

}  // namespace kiln::ort
