#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/ops/gemm/sm90/plan.hpp"

namespace kiln::cuda::hopper {

/// What a layer's launches share.
struct Layer {
  Plan plan;
  DeviceProperties device;
  PackedWeights weights;
  std::vector<unsigned> scalars;
  bool reverse = false;

  Problem problem_at(const Arguments& shapes) const;
};

/// `functions` are the product's, and then the repack's if the plan has one.
std::unique_ptr<Launch> make_launch(std::shared_ptr<const Layer> layer, const Tile& tile,
                                    std::vector<Function> functions, const Arguments& shapes, const Bindings& symbols);

}  // namespace kiln::cuda::hopper
