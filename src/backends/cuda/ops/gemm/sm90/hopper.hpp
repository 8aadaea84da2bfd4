// Convolutions and matrix products on Hopper's tensor cores.
#pragma once

#include <functional>
#include <vector>

#include "backends/cuda/device.hpp"

namespace kiln::cuda::hopper {

struct Plan;

/// Lowers the nodes of one graph that it can take.
class Products {
 public:
  explicit Products(Device& device) : device_(device) {}

  /// Empty for a node that the portable kernels must run.
  std::vector<Step> lower(const Node& node, const Lowering& lowering);
  /// As Backend::revise.
  void revise(std::vector<Step>& steps, const std::function<bool(Value)>& is_read_elsewhere) const;

 private:
  std::vector<Step> lower_concat(const Node& node, const Lowering& lowering);
  Step make_step(Plan plan, const Lowering& lowering);

  Device& device_;
  bool reverse_ = false;
};

}  // namespace kiln::cuda::hopper
