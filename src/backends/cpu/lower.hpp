#pragma once

#include "backends/cpu/kernel.hpp"

namespace kiln::cpu {

/// The steps for `node`, which may take over the work of the nodes before it. The reference runs what no kernel takes.
std::vector<Step> lower_node(const Node& node, const std::shared_ptr<Device>& device, const Lowering& lowering);

}  // namespace kiln::cpu
