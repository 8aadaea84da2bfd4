// Which tensors and weights are too large or too small for FP16, given the magnitudes that were measured.
#pragma once

#include "precision/narrowing.hpp"
#include "precision/peak_meter.hpp"

namespace kiln {

/// Of a fused graph, whose values all have names.
KeptWide beyond_half_range(const Graph& graph, const Peaks& peaks, const Reporter& reporter);

/// Below this, float16 has too few digits left.
constexpr double kFaintForHalf = 0x1p-13;
/// Later data may be larger than the samples.
constexpr double kLargestForHalf = 65504.0 / 2;

}  // namespace kiln
