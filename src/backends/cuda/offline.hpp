#pragma once

#include <memory>

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

/// A back end for a GPU that need not be there. It lowers, chooses without timing, and compiles into `options.cache`,
/// but cannot run anything.
std::unique_ptr<Backend> make_offline_backend(const DeviceProperties& properties, const BackendOptions& options);

}  // namespace kiln::cuda
