#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/ops/gemm/sm90/binding.hpp"
#include "backends/cuda/ops/gemm/sm90/ending.hpp"

namespace kiln::cuda::hopper {

/// What one step makes of a layer.
struct GemmForm {
  std::shared_ptr<const Layer> layer;
  std::shared_ptr<const Ending> ending;  ///< Null if tiles are only stored.
  bool reverse = false;                  ///< See ProductParameters.
};

/// `functions` are the product's, and then the repack's if the plan has one.
std::unique_ptr<Launch> make_launch(GemmForm form, const Tile& tile, std::vector<Function> functions,
                                    const Arguments& shapes, const Bindings& symbols);

}  // namespace kiln::cuda::hopper
