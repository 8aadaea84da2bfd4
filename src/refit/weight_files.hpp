// The files from which a refit takes its weights.
#pragma once

#include <map>
#include <string>

#include "engine_file/model.hpp"

namespace kiln {

struct NamedWeights {
  std::map<std::string, Tensor> arrays;
  /// From a model or its parameter file, which holds every weight and may hold more than the engine uses.
  bool is_whole_model = false;
  std::shared_ptr<const Graph> graph = {};  ///< As it was read, if they came from a model.
};

/// From a model, a parameter file, an .npz or a .safetensors file.
NamedWeights read_weights(const std::string& path, const Model& model);

}  // namespace kiln
