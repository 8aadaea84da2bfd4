#pragma once

#include <cstdlib>

#include "backends/op_suite.hpp"

namespace kiln::harness {

/// Graphs that reach the GPU kernels' fusions and variants, which the op suite's small, lone ops do not.
OpCases gpu_layer_cases();

/// While it lives, builds take every fusion that they would otherwise race, unless KILN_CUDA_KERNELS says otherwise.
class AlwaysFusing {
 public:
  AlwaysFusing() { setenv(kSwitch, "fused", 0); }
  AlwaysFusing(const AlwaysFusing&) = delete;
  AlwaysFusing& operator=(const AlwaysFusing&) = delete;
  ~AlwaysFusing() {
    if (!was_set_) unsetenv(kSwitch);
  }

 private:
  static constexpr const char* kSwitch = "KILN_CUDA_KERNELS";
  bool was_set_ = std::getenv(kSwitch) != nullptr;
};

}  // namespace kiln::harness
