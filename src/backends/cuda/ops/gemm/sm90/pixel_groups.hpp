// A convolution with few output channels can compute several neighbouring pixels as one pixel with more channels. Their
// windows overlap, so less input goes through the tensor cores' memory, which is what limits such a layer.
#pragma once

#include "backends/cuda/ops/gemm/sm90/plan.hpp"

namespace kiln::cuda::hopper {

/// Where that pays, sets the plan's `pixels` and `grouped_weights`, and reshapes its output.
void group_pixels(Plan& plan, const Node& node, const Lowering& lowering);

}  // namespace kiln::cuda::hopper
