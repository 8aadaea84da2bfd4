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

enum class ConstantKinds { kLiterals, kAll };

/// Of a graph as it was read: its named literals other than short lists of integers, and with `kAll` its Params too.
std::map<std::string, Tensor> named_constants(const Graph& graph, ConstantKinds kinds);

}  // namespace kiln
