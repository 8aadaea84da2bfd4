#pragma once

#include <set>
#include <string>

#include "precision/precision.hpp"

namespace kiln {

/// What measurement adds to the rules.
struct KeptWide {
  std::set<std::string> tensors;  ///< By `source_name`: stored as float32, and read so.
  std::set<std::string> layers;   ///< By `layer_name`: they compute in float32.
};

/// The float type of the layers that `layer_precisions` does not name; nothing leaves the model's own.
std::optional<DType> default_float_type(const Config& config);

bool narrows_to_fp16(const Config& config);

/// Stores the activations and product weights of an optimised graph in the float type that `config` asks for, narrower
/// or wider than the model's, but for those that must stay float32. Inputs and outputs keep their types.
Graph narrow_floats(const Graph& graph, const Config& config, const PassContext& context, const KeptWide& kept = {});

}  // namespace kiln
