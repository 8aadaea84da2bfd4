// Whether an INT8 graph's activation ranges suit other weights, judged without data.
#pragma once

#include "precision/precision.hpp"

namespace kiln {

/// `refitted` is `calibrated` with other weights. Both run on made-up inputs of the magnitude that fills the ranges of
/// `calibrated` best. Refuses if `refitted` loses markedly more to clipping and rounding, and names the worst layer.
void require_ranges_to_fit(const Graph& calibrated, const Graph& refitted, const Config& config, Evaluator evaluator,
                           const PrecisionHost& host);

}  // namespace kiln
