// Chooses the 8-bit steps of activations.
#pragma once

#include <unordered_map>
#include <vector>

#include "precision/quantization_plan.hpp"
#include "precision/quantized_ops.hpp"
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

/// Ways to split the spread between an input's channels with the weights that read them. No one suits every model.
enum class Equalization {
  kNone,
  kCautious,  ///< By predicted noise, with much headroom in each channel: for features that fire on few inputs.
  kHalfway,   ///< The square root of each range: for transformers, whose outliers mislead the prediction.
  kBold,      ///< By predicted noise, with little headroom: for depthwise networks.
};

struct GroupEncoding {
  Encoding encoding;
  double step = 1;
  std::vector<double> factors;  ///< Each channel's scale is its factor times the step; empty if they are equal.
};

/// A factor by which to divide each channel, and multiply the weights that read it. Empty if that gains little.
std::vector<double> equalizing_factors(const TensorGroup& group, const TensorRanges& ranges, Equalization mode);

GroupEncoding encode_group_as_fp8(const TensorGroup& group, const TensorRanges& ranges);
GroupEncoding encode_group(const TensorGroup& group, const TensorRanges& ranges, Equalization mode,
                           std::vector<double> factors);

}  // namespace kiln
