#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/ops/gemm/sm90/binding.hpp"

namespace kiln::cuda::hopper {

/// `functions` are the product's, and then the repack's if the plan has one. For `reverse`, see ProductParameters.
std::unique_ptr<Launch> make_launch(std::shared_ptr<const Layer> layer, const Tile& tile, bool reverse,
                                    std::vector<Function> functions, const Arguments& shapes, const Bindings& symbols);

}  // namespace kiln::cuda::hopper
