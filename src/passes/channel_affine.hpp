// Runs of constant scales and shifts, one for each channel, as BatchNorm and biases leave after a product.
#pragma once

#include <vector>

#include "passes/match.hpp"

namespace kiln {

/// The nodes that scale or shift `x` in turn, each the only reader of the one before.
std::vector<const Node*> affine_steps(const Graph& graph, Value x);

/// x * scale + shift. Each is a vector over the channels, a vector of one, or none.
struct ChannelAffine {
  Value scale, shift;
};
/// What the steps of the old graph amount to, as constants of the new one, in the type that `x` is computed in.
ChannelAffine fold_affine(Builder& b, Value x, const std::vector<const Node*>& steps);

}  // namespace kiln
