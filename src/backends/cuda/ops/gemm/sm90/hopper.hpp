// Convolutions and matrix products on Hopper's tensor cores.
#pragma once

#include <optional>
#include <unordered_map>

#include "backends/cuda/ops/gemm/sm90/chain_tiles.hpp"

namespace kiln::cuda::hopper {

struct Layer;

/// Lowers the products of one graph. The steps of one node, on rival routes, share its packed weights.
class Products {
 public:
  /// `node` is in the job's region. Empty for one that the portable kernels must run.
  std::optional<Step> lower(const Node& node, const RegionJob& job);
  Step lower(const Plan& plan, const RegionJob& job);
  Step lower(const Chain& chain, const RegionJob& job);

  /// Flips from each step to the next: see ProductParameters.
  bool reverse = false;

 private:
  /// With the bytes of its weights, if no earlier step has them.
  std::pair<std::shared_ptr<const Layer>, std::size_t> layer_of(const Plan& plan, const RegionJob& job);

  std::unordered_map<const Node*, std::weak_ptr<const Layer>> layers_;
};

}  // namespace kiln::cuda::hopper
