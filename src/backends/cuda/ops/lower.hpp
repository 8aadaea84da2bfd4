// Chooses the kernels of a region.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/device.hpp"
#include "backends/cuda/ops/gemm/sm90/hopper.hpp"

namespace kiln::cuda {

/// Whether products of this type do, on a GPU that has TF32, and on this one.
bool uses_tensor_cores(DType dtype, const Config& config);
bool uses_tensor_cores(DType dtype, const Device& device);
/// As Backend::declines.
std::optional<std::string> declines_layer(const Node& node, const DeviceProperties& gpu);
/// As Backend::lower. Every GEMM that `wgmma` does not take gets the kernel that runs on any GPU.
std::vector<Step> lower_region(const RegionJob& job, hopper::Products& wgmma);
/// A product in the region, by itself.
Step lower_gemm(const Node& node, const RegionJob& job, hopper::Products& wgmma);
/// One piece of element-wise work, as a step that is named after the root.
Step lower_elementwise(const ElementwiseWork& work, const RegionJob& job);

}  // namespace kiln::cuda
