// Convolutions and matrix products on Hopper's tensor cores.
#pragma once

#include <optional>

#include "backends/cuda/device.hpp"

namespace kiln::cuda::hopper {

/// Lowers the products of one graph.
class Products {
 public:
  /// `node` is in the job's region. Empty for one that the portable kernels must run.
  std::optional<Step> lower(const Node& node, const RegionJob& job);

 private:
  /// Flips from each layer to the next: see ProductParameters.
  bool reverse_ = false;
};

}  // namespace kiln::cuda::hopper
