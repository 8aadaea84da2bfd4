// A MatMul of a few rows by constant weights, whose time is that of reading those.
#pragma once

#include "backends/cuda/ops/generator.hpp"
#include "backends/cuda/tune/tunable.hpp"

namespace kiln::cuda {

/// The most rows for which the kernel suits `node`; 0 if it does not take it.
std::int64_t most_matvec_rows(const Node& node, const DeviceProperties& gpu);
/// Whether this is a Norm that the kernel can apply to its rows.
bool normalizes_rows_by_constants(const Node& node);
Step lower_matvec(Generator g, const SharedMatrix& matrix);

}  // namespace kiln::cuda
