// The rival ways to compute a region.
#pragma once

#include "backends/cuda/ops/gemm/sm90/hopper.hpp"
#include "backends/cuda/tune/rivals.hpp"

namespace kiln::cuda {

/// None where there is only one way. They refer to both arguments.
std::vector<Route> routes_of(const RegionJob& job, hopper::Products& wgmma);

}  // namespace kiln::cuda
