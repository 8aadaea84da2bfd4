#pragma once

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

/// The GPU as KILN_CUDA_KERNELS has the kernels see it: as it is, without its own kernels, or as an older one.
DeviceProperties with_kernel_switch(DeviceProperties gpu);

}  // namespace kiln::cuda
