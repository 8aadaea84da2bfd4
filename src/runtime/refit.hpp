#pragma once

#include <memory>
#include <vector>

#include "kiln/engine.hpp"
#include "runtime/compiled.hpp"
#include "runtime/weight_files.hpp"

namespace kiln {

/// Notes which weights of `source`, the graph as it was read, a refit of `model` must refuse or may ignore.
void note_source_weights(const Graph& source, Model& model);

/// Replays the recipes that depend on `weights`, and packs them for the same kernels.
std::shared_ptr<const Compiled> refitted(const Compiled& compiled, const NamedWeights& weights);
std::vector<TensorSpec> refittable_weights(const Graph& graph);

}  // namespace kiln
