// A denormal can cost a hundred cycles an operation, so products flush them to zero. Other layers keep them: an
// epsilon such as the 1e-38 in log(x + 1e-38) is one.
#pragma once

#include <cstdint>

#include "backends/backend.hpp"

namespace kiln::cpu {

/// Sets the calling thread's mode while it lives.
class DenormalMode {
 public:
  explicit DenormalMode(bool flushes);
  DenormalMode(const DenormalMode&) = delete;
  DenormalMode& operator=(const DenormalMode&) = delete;
  ~DenormalMode();

  static bool is_flushing();

 private:
  bool was_flushing_;
};

/// Whether the step is a product whose element-wise work cannot make much of a denormal.
bool may_flush_denormals(const Step& step);

}  // namespace kiln::cpu
