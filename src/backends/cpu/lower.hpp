#pragma once

#include "backends/cpu/kernel.hpp"
#include "backends/cpu/microcode.hpp"
#include "backends/cpu/product.hpp"

namespace kiln::cpu {

/// The reference runs what no kernel takes.
std::vector<Step> lower_region(const Region& region, const std::shared_ptr<Device>& device);

/// Each is empty if the kernels do not take it.
std::optional<Product> product_of(const Node& node);
std::optional<Microcode> microcode_of(const ElementwiseWork& work, const Device& device);

}  // namespace kiln::cpu
