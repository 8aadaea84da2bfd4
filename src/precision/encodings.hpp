// Chooses the 8-bit steps of activations.
#pragma once

#include <unordered_map>
#include <vector>

#include "precision/int8_plan.hpp"
#include "precision/integer_ops.hpp"
#include "precision/statistics.hpp"

namespace kiln {

/// What is known of a tensor. `channels` is empty without data.
struct TensorRange {
  Interval range;
  std::vector<ChannelStatistics> channels = {};
  /// Whether each sample gives each channel a single number, which is too few to trust its own range.
  bool pooled = false;
};
using TensorRanges = std::unordered_map<Value, TensorRange>;

/// How far the ranges that calibration saw in single channels are trusted. Sparse features, which fire on few inputs,
/// need caution.
enum class Equalization { kNone, kCautious, kBold };

struct GroupEncoding {
  Encoding encoding;
  double step = 1;
  std::vector<double> factors;  ///< Each channel's scale is its factor times the step; empty if they are equal.
};

/// Equalisation: a factor by which to divide each channel, and multiply the weights that read it, so that rounding
/// both adds the least noise to the layers' results. Empty if that gains little.
std::vector<double> equalizing_factors(const TensorGroup& group, const TensorRanges& ranges, Equalization mode);

GroupEncoding encode_group(const TensorGroup& group, const TensorRanges& ranges, Equalization mode,
                           std::vector<double> factors);

}  // namespace kiln
