// Gives a MatMul by constant weights the matrix-vector kernel, for the runs in which it has few rows.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

/// Whether the matrix-vector kernel takes `node` in some runs.
bool may_have_few_rows(const Node& node, const DeviceProperties& gpu);
/// The products that take `value`, reshaped or not, as their left operand alone. Empty if anything else reads it.
std::vector<const Node*> products_reading(const Graph& graph, Value value);

class FewRowProducts {
 public:
  /// `lower_plainly` gives the node's steps for any number of rows. Where the rows vary, those steps and the
  /// matrix-vector kernel take turns, on one copy of the weights. A Norm that the kernel does itself is then idle too.
  std::vector<Step> lower(const RegionJob& job, const std::function<std::vector<Step>()>& lower_plainly);

 private:
  void idle_if_fused(const Node& node, const Graph& graph, std::vector<Step>& steps) const;

  /// The products that normalise their own rows, each with the most rows for which it does.
  std::unordered_map<const Node*, std::int64_t> normalizing_;
};

}  // namespace kiln::cuda
