#pragma once

#include "backends/cpu/packed_matrix.hpp"
#include "backends/cpu/steps.hpp"

namespace kiln::cpu {

/// Whether a MatMul by BF16 weights has the rows to repay BF16 instructions, and no Gather that shares its weights.
bool is_better_in_bfloats(const Node& node, const Lowering& lowering, const Device& device);

/// Lowers the nodes that read weights of 16 bits or fewer. Those that read the same weights share one copy.
class PackedSteps {
 public:
  /// Empty for any node but such a MatMul or Gather, or an Unpack.
  std::optional<Step> lower(const Node& node, const DevicePointer& device);

 private:
  std::vector<std::shared_ptr<PackedMatrix>> matrices_;
};

}  // namespace kiln::cpu
