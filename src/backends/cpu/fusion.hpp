// The CPU's fusion passes. Both keep an intermediate image in the cache.
#pragma once

#include "backends/cpu/kernel.hpp"
#include "backends/fuser.hpp"

namespace kiln::cpu {

/// Joins a depthwise convolution with the convolution before it and the pointwise one after it.
void fuse_depthwise_chain(Fuser& fuser, const Device& device);
/// Element-wise work that only a pointwise convolution reads is done on each strip of rows, just before its use.
void fuse_prologue(Fuser& fuser, const Device& device);

}  // namespace kiln::cpu
