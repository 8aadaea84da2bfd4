#pragma once

#include "backends/op_suite.hpp"

namespace kiln::harness {

/// Graphs that reach the GPU kernels' fusions and variants, which the op suite's small, lone ops do not.
OpCases gpu_layer_cases();

}  // namespace kiln::harness
