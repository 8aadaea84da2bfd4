#pragma once

#include "backends/cuda/ops/gemm/sm90/plan.hpp"

namespace kiln::cuda::hopper {

/// The plan's epilogue, with its inner roundings to 8 bits done by float additions. The instructions that round and
/// convert are eight times slower, and would limit a layer with little K.
Program with_quick_rounding(const Plan& plan);

}  // namespace kiln::cuda::hopper
