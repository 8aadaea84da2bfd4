#include "backends/reference/sample.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/reference/kernels.hpp"

namespace kiln::reference {
namespace {

using Weights = std::vector<std::uint32_t>;

/// The largest threshold for which the `measure` of the weights from there up is at least `needed`.
template <class Measure>
std::uint32_t highest_threshold(Weights open, double needed, Measure measure) {
  std::erase(open, 0);
  std::uint32_t threshold = 0;
  std::uint64_t above_open = 0;
  for (std::uint32_t bit = 1U << 31; bit != 0; bit /= 2) {
    const std::uint32_t trial = threshold | bit;
    std::uint64_t above = above_open;
    for (const std::uint32_t weight : open) above += weight >= trial ? measure(weight) : 0;
    const bool is_enough = static_cast<double>(above) >= needed;
    if (is_enough) threshold = trial;
    if (!is_enough) above_open = above;
    std::erase_if(open, [&](std::uint32_t weight) { return (weight >= trial) != is_enough; });
  }
  return threshold;
}

double total_from(const Weights& weights, std::uint32_t threshold) {
  std::uint64_t total = 0;
  for (const std::uint32_t weight : weights) total += weight >= threshold ? weight : 0;
  return static_cast<double>(total);
}

/// NaN if any is. Several running maxima do not wait for each other, and so become vector code.
float largest_of(std::span<const float> logits) {
  constexpr std::size_t kLanes = 16;
  std::array<float, kLanes> peaks;
  peaks.fill(-HUGE_VALF);
  const auto raise = [](float& peak, float logit) { peak = logit > peak || std::isnan(logit) ? logit : peak; };
  for (; logits.size() >= kLanes; logits = logits.subspan(kLanes)) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) raise(peaks[lane], logits[lane]);
  }
  float largest = -HUGE_VALF;
  for (const float peak : peaks) raise(largest, peak);
  for (const float logit : logits) raise(largest, logit);
  return largest;
}

std::int64_t sample_token(std::span<const float> logits, const Draw& draw) {
  const float largest = largest_of(logits);
  if (!std::isfinite(largest)) return -1;
  if (!(draw.temperature > 0)) return std::ranges::find(logits, largest) - logits.begin();

  Weights weights;
  weights.reserve(logits.size());
  for (const float logit : logits) {
    weights.push_back(static_cast<std::uint32_t>(std::exp((logit - largest) / draw.temperature) * 0x1p31F));
  }
  std::uint32_t threshold = 0;
  if (draw.top_k >= 1) threshold = highest_threshold(weights, draw.top_k, [](std::uint32_t) { return 1U; });
  if (draw.top_p < 1) {
    const double needed = std::max(draw.top_p * total_from(weights, threshold), 1.0);
    threshold = highest_threshold(weights, needed, [](std::uint32_t weight) { return weight; });
  }
  auto left = static_cast<std::int64_t>(draw.uniform * total_from(weights, threshold));
  const auto is_drawn = [&](std::uint32_t weight) { return weight >= threshold && (left -= weight) < 0; };
  return std::ranges::find_if(weights, is_drawn) - weights.begin();
}

}  // namespace

void compute(const op::Sample& /*op*/, const Invocation& call) {
  const Tensor logits = Tensor::copy_of(call.in[0]).cast(DType::kFloat32);
  const auto vocabulary = static_cast<std::size_t>(logits.shape().back());
  for (std::int64_t row = 0; row < call.out[0].size(); ++row) {
    call.out[0].as<std::int64_t>()[row] =
        sample_token({logits.as<float>() + row * vocabulary, vocabulary}, call.in[1].as<Draw>()[row]);
  }
}

}  // namespace kiln::reference
