// Convolutions and matrix products on Hopper's tensor cores.
#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/library.hpp"

namespace kiln::cuda::hopper {

struct Plan;
struct Layer;

/// Lowers the nodes of one graph that it can take.
class Products {
 public:
  explicit Products(Library& device) : device_(device) {}

  /// Empty for a node that the portable kernels must run.
  std::vector<Step> lower(const Node& node, const Lowering& lowering);
  /// Packs and uploads the weights of the steps that were lowered since the last call.
  void upload_weights(const Lowering& lowering);

 private:
  std::vector<Step> lower_concat(const Node& node, const Lowering& lowering);
  Step make_step(Plan plan);

  Library& device_;
  std::vector<std::shared_ptr<Layer>> waiting_;
  bool reverse_ = false;
};

}  // namespace kiln::cuda::hopper
