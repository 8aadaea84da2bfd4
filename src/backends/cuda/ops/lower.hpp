// The kernels that run on every GPU from sm_75 on, and take every shape.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

/// Whether products of this type do, on a GPU that has TF32, and on this one.
bool uses_tensor_cores(DType dtype, const Config& config);
bool uses_tensor_cores(DType dtype, const Device& device);
/// As Backend::declines.
std::optional<std::string> declines_layer(const Node& node, const DeviceProperties& gpu);
/// As Backend::lower, for a node that is not declined.
std::vector<Step> lower_layer(const Node& node, const Lowering& lowering, Device& device);
/// One piece of element-wise work, as a step that is named after `node`.
Step lower_elementwise(const Node& node, const ElementwiseWork& work, Device& device);

}  // namespace kiln::cuda
