#pragma once

#include "backends/cuda/ops/gemm/sm90/plan.hpp"
#include "backends/cuda/tune/tunable.hpp"

namespace kiln::cuda::hopper {

/// As TunableKernel::expected: plain sums over the graph's own weights, and the reference back end's epilogue.
std::vector<double> expected_elements(const Plan& plan, const Arguments& shapes, const Bindings& symbols,
                                      const ElementReader& read, const Ints& indices);

}  // namespace kiln::cuda::hopper
