// The text that instantiates gemm.cuh, chain.cuh and repack.cuh.
#pragma once

#include "backends/cuda/ops/gemm/sm90/chain_tiles.hpp"
#include "backends/cuda/ops/gemm/sm90/ending.hpp"

namespace kiln::cuda::hopper {

/// See TunableKernel::signature.
std::string signature_of(const Plan& plan);
/// It holds no size, so that layers share their code.
KernelSource product_source(const Plan& plan, const Tile& tile, const Ending* ending);
KernelSource chain_source(const Chain& chain, int warpgroups);
KernelSource repack_source(const Plan& plan);

}  // namespace kiln::cuda::hopper
