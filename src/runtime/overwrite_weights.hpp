// A refit in place. A CUDA graph that the caller has captured holds the weights' addresses, so those must not change.
#pragma once

#include "runtime/compiled.hpp"

namespace kiln {

/// Whether every weight of `in_use` is in device memory that `fresh` lays out alike. That holds for a plan of one
/// segment on a GPU.
bool can_overwrite_weights(const Compiled& in_use, const Compiled& fresh);

/// Waits for the device, and copies. No run may be enqueued meanwhile.
void overwrite_weights(const Compiled& in_use, const Compiled& fresh);

}  // namespace kiln
