// The kernel of excitation_fusion.
#pragma once

#include "backends/cuda/ops/generator.hpp"

namespace kiln::cuda {

/// The weights of a float product as [results, inputs], if it multiplies whole rows by a constant matrix.
std::optional<Operand> dense_weights(const Node& node);
Step lower_excitation(Generator g);

}  // namespace kiln::cuda
