#include "precision/encodings.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "support/numeric.hpp"

namespace kiln {
namespace {

/// Factors are fitted to the samples, so they must cut the noise's variance to this share.
constexpr double kEqualizationGain = 0.7;
/// A zero point costs work in every epilogue, so it must make the steps this much finer.
constexpr double kZeroPointGain = 1.15;
/// A float's precision does not depend on its scale, so room for fresh data costs only the smallest values a digit.
constexpr double kFp8Headroom = 2;

Interval range_of(const TensorGroup& group, const TensorRanges& ranges) {
  Interval range;
  for (const Value member : group.members) {
    if (const auto found = ranges.find(member); found != ranges.end()) range.include(found->second.range);
  }
  return range;
}

/// What each channel must be able to hold; empty if the group's channels are not known apart.
std::vector<Interval> channel_ranges(const TensorGroup& group, const TensorRanges& ranges, Equalization mode) {
  std::vector<Interval> channels;
  for (const Value member : group.members) {
    const auto found = ranges.find(member);
    if (!group.keeps_channels || found == ranges.end() || found->second.pooled) return {};
    const std::vector<ChannelStatistics>& own = found->second.channels;
    if (member.dim(-1) != std::ssize(own)) return {};
    channels.resize(own.size());
    for (std::size_t c = 0; c < own.size(); ++c) channels[c].include(own[c].extremes);
  }
  Interval all;
  std::vector<double> peaks;
  for (const Interval& channel : channels) {
    all.include(channel);
    if (channel.peak() > 0) peaks.push_back(channel.peak());
  }
  if (peaks.empty()) return {};
  const auto median = peaks.begin() + std::ssize(peaks) / 2;
  std::nth_element(peaks.begin(), median, peaks.end());
  // A channel that was quiet may yet speak, and any may exceed what was seen of it.
  const double quietest = mode == Equalization::kHalfway ? all.peak() / 32
                          : mode == Equalization::kBold  ? *median / 4
                                                         : *median;
  const double headroom = mode == Equalization::kHalfway ? 1 : mode == Equalization::kBold ? 1.5 : 4;
  for (Interval& channel : channels) {
    channel.include({-quietest, quietest});
    channel = {std::max(channel.low * headroom, all.low), std::min(channel.high * headroom, all.high)};
  }
  return channels;
}

GroupEncoding fitted_encoding(const TensorGroup& group, Interval range, const std::vector<Interval>& channels,
                              std::vector<double> factors) {
  if (!factors.empty()) {
    const Interval limit = std::exchange(range, {});
    for (std::size_t c = 0; c < factors.size(); ++c) {
      range.include(
          {std::max(channels[c].low, limit.low) / factors[c], std::min(channels[c].high, limit.high) / factors[c]});
    }
  }
  // Padding with anything but zeros is slow, and so is taking a zero point out of the sums at run time.
  const bool takes_zero_point = std::all_of(group.layers.begin(), group.layers.end(), [](const Node* layer) {
    return is_weighted_layer(*layer) && !pads_input(*layer);
  });
  const double unsigned_step = (range.high - range.low) / 255, signed_step = range.peak() / 127;
  const bool is_unsigned = range.low == 0 || (takes_zero_point && signed_step > kZeroPointGain * unsigned_step);
  const double step = std::max(is_unsigned ? unsigned_step : signed_step, 1e-30);
  Encoding encoding{is_unsigned ? DType::kUInt8 : DType::kInt8, factors.empty() ? std::vector{1.0} : factors,
                    is_unsigned ? std::llround(-range.low / step) : 0};
  for (double& scale : encoding.scales) scale *= step;
  return {encoding, step, std::move(factors)};
}

/// Predicts the variance that rounding one layer's input and weights adds to its results, but for a constant factor.
class RoundingNoise {
 public:
  RoundingNoise(const Node& layer, const std::vector<ChannelStatistics>& channels)
      : channels_(channels), squares_(channels.size()) {
    const Tensor& weights = *layer.inputs[1].constant();
    const bool by_rows = output_axis(layer) == 0;
    outputs_ = weights.shape()[output_axis(layer)];
    width_ = by_rows ? weights.shape().back() : weights.shape().front();
    taps_ = weights.size() / outputs_ / width_;
    peaks_.resize(outputs_ * width_);
    const float* element = weights.as<float>();
    for (std::int64_t row = 0, length = weights.shape().back(); row < weights.size() / length; ++row) {
      float* const peak = &peaks_[by_rows ? row / taps_ * width_ : row];
      double* const square = &squares_[by_rows ? first_channel(row / taps_) : row];
      for (std::int64_t i = 0; i < length; ++i, ++element) {
        float& largest = peak[by_rows ? i : i * width_];
        largest = std::max(largest, std::abs(*element));
        square[by_rows ? i : 0] += *element * *element;
      }
    }
  }

  /// The sum of the squared weights that read each channel.
  const std::vector<double>& squares() const { return squares_; }

  double operator()(const GroupEncoding& input) const {
    std::vector<float> factors(input.factors.begin(), input.factors.end());
    factors.resize(channels_.size(), 1);
    // About half of a rectified tensor is zeros, which are exact.
    const double rounded = input.encoding.dtype == DType::kUInt8 && input.encoding.zero == 0 ? 0.5 : 1;
    double noise = 0;
    std::vector<double> variances(channels_.size() / width_);
    for (std::size_t c = 0; c < channels_.size(); ++c) {
      noise += rounded * std::pow(input.step * factors[c], 2) * squares_[c];
      variances[c / width_] += channels_[c].variance / factors[c] / factors[c];
    }
    for (std::int64_t output = 0; output < outputs_; ++output) {
      const float *own = &factors[first_channel(output)], *peaks = &peaks_[output * width_];
      float largest = 0;
      for (std::int64_t i = 0; i < width_; ++i) largest = std::max(largest, peaks[i] * own[i]);
      noise += std::pow(largest / 127, 2) * static_cast<double>(taps_) * variances[first_channel(output) / width_];
    }
    return noise;
  }

 private:
  std::int64_t first_channel(std::int64_t output) const {
    return output / (outputs_ / (std::ssize(channels_) / width_)) * width_;
  }

  const std::vector<ChannelStatistics>& channels_;
  std::vector<double> squares_;
  std::vector<float> peaks_;  ///< [outputs, width]: the largest magnitude over the taps.
  std::int64_t outputs_ = 0, width_ = 0, taps_ = 0;
};

}  // namespace

std::vector<double> equalizing_factors(const TensorGroup& group, const TensorRanges& ranges, Equalization mode) {
  if (mode == Equalization::kNone) return {};
  const std::vector<Interval> channels = channel_ranges(group, ranges, mode);
  if (channels.size() < 2 || group.layers.empty()) return {};
  Interval all;
  for (const Interval& channel : channels) all.include(channel);
  std::vector<double> best, factors(channels.size());
  if (mode == Equalization::kHalfway) {
    for (const Interval& channel : channels) best.push_back(std::sqrt(channel.peak() / all.peak()));
    return best;
  }
  std::vector<RoundingNoise> layers;
  std::vector<double> reach(channels.size());
  for (const Node* layer : group.layers) {
    const RoundingNoise& noise = layers.emplace_back(*layer, ranges.at(layer->inputs[0]).channels);
    for (std::size_t c = 0; c < reach.size(); ++c) reach[c] += noise.squares()[c];
  }
  const double longest = std::max(*std::max_element(reach.begin(), reach.end()), 1e-30);
  const auto noise_of = [&](const std::vector<double>& factors) {
    const GroupEncoding encoding = fitted_encoding(group, all, channels, factors);
    double sum = 0;
    for (const RoundingNoise& layer : layers) sum += layer(encoding);
    return sum;
  };
  // Activations are best served by factors that follow their ranges, and weights by the inverse of their own.
  double lowest = kEqualizationGain * noise_of({});
  for (const double share : {0.3, 0.45, 0.6, 0.75, 1.0}) {
    for (const double weight_share : {0.0, 1 - share}) {
      for (std::size_t c = 0; c < factors.size(); ++c) {
        factors[c] = std::pow(channels[c].peak() / all.peak(), share) /
                     std::pow(std::max(reach[c] / longest, 1e-4), weight_share / 2);
      }
      if (const double noise = noise_of(factors); noise < lowest) {
        lowest = noise;
        best = factors;
      }
    }
  }
  return best;
}

GroupEncoding encode_group_as_fp8(const TensorGroup& group, const TensorRanges& ranges) {
  constexpr DType kType = DType::kFloat8E4M3FN;
  const double step = std::max(range_of(group, ranges).peak() * kFp8Headroom / highest_of(kType), 1e-30);
  return {{kType, {step}}, step, {}};
}

GroupEncoding encode_group(const TensorGroup& group, const TensorRanges& ranges, Equalization mode,
                           std::vector<double> factors) {
  const std::vector<Interval> channels =
      factors.empty() ? std::vector<Interval>{} : channel_ranges(group, ranges, mode);
  return fitted_encoding(group, range_of(group, ranges), channels, std::move(factors));
}

}  // namespace kiln
