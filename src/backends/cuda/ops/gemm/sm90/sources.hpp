// The text that instantiates gemm.cuh and repack.cuh.
#pragma once

#include "backends/cuda/ops/gemm/sm90/plan.hpp"

namespace kiln::cuda::hopper {

/// What is the same for every tile. It holds no size, so that layers share their code.
std::string plan_source(const Plan& plan);
KernelSource product_source(const Plan& plan, const Tile& tile);
KernelSource repack_source(const Plan& plan);

}  // namespace kiln::cuda::hopper
