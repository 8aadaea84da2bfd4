// A depthwise convolution in one kernel with the pointwise convolutions around it.
#pragma once

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

/// One of the pointwise convolutions may be null.
struct SeparableBlock {
  const Node *expansion, *depthwise, *projection;
};

/// Empty if the kernel can compute it. Whether other nodes read its inner results is the caller's to check.
std::string_view objection_to_separable(const SeparableBlock& block, const DeviceProperties& gpu);
double estimate_microseconds(const SeparableBlock& block, const DeviceProperties& gpu, const Bindings& symbols);
Step lower_separable(const SeparableBlock& block, const RegionJob& job);

}  // namespace kiln::cuda
