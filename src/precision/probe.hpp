// Finds how large a model's tensors get when there is no data, by running inputs of our own making.
#pragma once

#include "precision/peak_meter.hpp"

namespace kiln {

/// Of a fused graph, whose values all have names. Empty if it cannot run on made-up inputs, or would take too long.
Peaks probe_peaks(const Graph& graph, const Config& config, const PassContext& context, const PrecisionHost& host);

}  // namespace kiln
