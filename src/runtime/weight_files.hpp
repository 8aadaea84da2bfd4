// The files from which a refit takes its weights.
#pragma once

#include <map>
#include <string>

#include "runtime/model.hpp"

namespace kiln {

struct NamedWeights {
  std::map<std::string, Tensor> arrays;
  /// From a model or its parameter file, which holds every weight and may hold more than the engine uses.
  bool is_whole_model = false;
};

/// From a model, a parameter file, an .npz or a .safetensors file.
NamedWeights read_weights(const std::string& path, const Model& model);

/// The Params of a graph as it was read, and its named integer constants other than short lists of sizes.
std::map<std::string, Tensor> named_constants(const Graph& graph);

}  // namespace kiln
