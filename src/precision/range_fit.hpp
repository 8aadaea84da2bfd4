// Whether an INT8 or FP8 graph's activation ranges suit other weights, judged without data.
#pragma once

#include "precision/precision.hpp"

namespace kiln {

/// How well the weights that were calibrated suit their ranges.
struct RangeFit {
  /// The lowest and highest of the made-up inputs that fill the ranges best.
  std::vector<double> inputs;
  /// What each rounding to 8 bits loses on those.
  std::vector<double> losses;
};

/// `refitted` is `current` with other weights. Refuses if it loses markedly more to clipping and rounding than the
/// weights that were calibrated, and names the worst layer. Those are `current`'s unless an earlier refit returned
/// `calibrated`, so that small steps cannot add up unseen.
RangeFit require_ranges_to_fit(const Graph& current, const Graph& refitted, RangeFit calibrated, const Config& config,
                               Evaluator evaluator, const PrecisionHost& host);

}  // namespace kiln
