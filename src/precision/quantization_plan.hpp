// Which tensors are stored in 8 bits, given the layers that are INT8 or FP8.
#pragma once

#include <functional>
#include <vector>

#include "ir/graph.hpp"
#include "kiln/config.hpp"

namespace kiln {

/// Values that share one encoding, because pools, concatenations and views lead from one to another.
struct TensorGroup {
  std::vector<Value> members;
  std::vector<const Node*> layers;  ///< The quantised layers that read it.
  bool keeps_channels = true;  ///< Each channel may have its own scale: members agree on them, and weights undo it.
};

struct QuantizationPlan {
  bool is_fp8 = false;
  std::vector<const Node*> layers;
  std::vector<TensorGroup> groups;
  // These go by value.
  std::vector<int> group_of;      ///< -1 for none.
  std::vector<bool> from_stored;  ///< Its own op runs on 8-bit operands.
  std::vector<bool> only_stored;  ///< Float readers, such as a residual Add, read it dequantised.
};

/// Layers whose input has no range are left out.
QuantizationPlan plan_quantization(const Graph& graph, const Config& config, const std::vector<const Node*>& layers,
                                   const std::function<bool(Value)>& has_range);

/// By value, whether its op cannot give a negative number.
std::vector<bool> non_negative_values(const Graph& graph);

}  // namespace kiln
