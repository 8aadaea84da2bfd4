// Convolutions and matrix products on Hopper's tensor cores.
#pragma once

#include <map>
#include <optional>

#include "backends/cuda/ops/gemm/sm90/chain_tiles.hpp"
#include "backends/cuda/ops/gemm/sm90/ending.hpp"

namespace kiln::cuda::hopper {

struct Layer;

/// The lowest estimate is first. `ending` may be null.
std::vector<Tile> ranked_tiles(const Problem& problem, const Ending* ending, const DeviceProperties& device);

/// Lowers the products of one graph. The steps of one node, on rival routes, share its packed weights.
class Products {
 public:
  /// `node` is in the job's region. Empty for one that the portable kernels must run.
  std::optional<Step> lower(const Node& node, const RegionJob& job);
  Step lower(const Plan& plan, const RegionJob& job, const std::shared_ptr<const Ending>& ending = {});
  Step lower(const Chain& chain, const RegionJob& job);

  /// Flips from each step to the next: see ProductParameters.
  bool reverse = false;

 private:
  /// With the bytes of its weights, if no earlier step has them.
  std::pair<std::shared_ptr<const Layer>, std::size_t> layer_of(const Plan& plan, const RegionJob& job);

  std::map<std::vector<const Node*>, std::weak_ptr<const Layer>> layers_;
};

}  // namespace kiln::cuda::hopper
