#pragma once

#include "backends/cpu/kernel.hpp"

namespace kiln::cpu {

/// Decides which float convolutions use Winograd, and records it in the engine's KernelCache. A choice comes from that
/// cache, or else from the timing cache, from timing, or from a cost model. Then allows the other shortcuts, which
/// follow from the shapes and the processor alone.
void choose_algorithms(const std::shared_ptr<Device>& device, std::span<Step* const> steps, const Bindings& symbols,
                       const BackendOptions& options);

}  // namespace kiln::cpu
