// Gives a MatMul by constant weights the matrix-vector kernel, for the runs in which it has few rows.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

class FewRowProducts {
 public:
  explicit FewRowProducts(Device& device) : device_(device) {}

  /// `lower_plainly` gives the node's steps for any number of rows. Where the rows vary, those steps and the
  /// matrix-vector kernel take turns, on one copy of the weights. A Norm that the kernel does itself is then idle too.
  std::vector<Step> lower(const Node& node, const Lowering& lowering,
                          const std::function<std::vector<Step>()>& lower_plainly);

 private:
  /// The Norm that makes a product's left operand, if it makes nothing that could not take it over as well.
  const Node* fusable_norm(const Node& product, const Lowering& lowering) const;
  void idle_if_fused(const Node& node, const Lowering& lowering, std::vector<Step>& steps) const;

  Device& device_;
  /// The products that normalise their own rows, each with the most rows for which it does.
  std::unordered_map<const Node*, std::int64_t> normalizing_;
};

}  // namespace kiln::cuda
