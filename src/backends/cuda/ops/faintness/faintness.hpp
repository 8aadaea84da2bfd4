// The kernel behind `Backend::report_faint_rows`.
#pragma once

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

KernelSource faintness_source();
bool launch_faintness(Queue& queue, const Function& function, std::span<const TensorView> inputs, double least_peak);

}  // namespace kiln::cuda
