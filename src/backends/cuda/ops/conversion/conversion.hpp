// The kernel behind `Backend::convert`.
#pragma once

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

KernelSource conversion_source();
bool launch_conversion(Queue& queue, const Function& function, const TensorView& from, void* to, DType dtype,
                       void* doubt);

}  // namespace kiln::cuda
