#pragma once

#include <memory>
#include <vector>

#include "kiln/engine.hpp"
#include "plan/compiled.hpp"
#include "refit/weight_files.hpp"

namespace kiln {

/// Replays the recipes that depend on `weights`, and packs them for the same kernels.
std::shared_ptr<const Compiled> refitted(const Compiled& compiled, const NamedWeights& weights);
/// Decides the precisions again on `data`, with the new weights, and so may need other kernels.
std::shared_ptr<const Compiled> recalibrated(const Compiled& compiled, const NamedWeights& weights,
                                             const Dataset& data);
std::vector<TensorSpec> refittable_weights(const Graph& graph);

}  // namespace kiln
