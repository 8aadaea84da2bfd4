#pragma once

#include <array>
#include <memory>

#include "backends/cuda/ops/gemm/sm90/binding.hpp"

namespace kiln::cuda::hopper {

/// By Chain::Role; null for a GEMM that the chain lacks.
using ChainLayers = std::array<std::shared_ptr<const Layer>, 3>;

/// `weight_bytes` are those that no other step counts.
Step chain_step(const ChainLayers& layers, bool stores_body, bool reverse, std::size_t weight_bytes);

}  // namespace kiln::cuda::hopper
