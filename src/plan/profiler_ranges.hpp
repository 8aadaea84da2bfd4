#pragma once

#include <memory>

#include "backends/backend.hpp"

namespace kiln {

/// Under an NVTX profiler, such as Nsight Systems, puts each run of `launch` in a range named after its layer.
std::unique_ptr<Launch> with_profiler_range(std::unique_ptr<Launch> launch, const Step& step);

}  // namespace kiln
