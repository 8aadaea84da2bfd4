#include "precision/headroom.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/numeric.hpp"

namespace kiln {
namespace {

constexpr std::size_t kTailSamples = 12;
/// A sample that is clipped is clipped in several elements.
constexpr double kClippedElements = 4;
/// Of the variance of rounding.
constexpr double kAllowedClipping = 0.02;
constexpr double kMostHeadroom = 4;

}  // namespace

void Headroom::observe(const Tensor& tensor, std::int64_t samples) {
  if (samples == 0 || tensor.shape().empty() || tensor.shape()[0] % samples != 0) samples = 1;
  const std::size_t length = tensor.size() / samples;
  for (std::int64_t sample = 0; sample < samples; ++sample) {
    largest_.push_back(largest_finite_magnitude({tensor.as<float>() + sample * length, length}));
  }
  std::ranges::sort(largest_, std::greater());
  largest_.resize(std::min(largest_.size(), kTailSamples));
  elements_ += static_cast<double>(tensor.size());
}

double Headroom::factor() const {
  if (largest_.size() < 2 || largest_.front() == 0) return 1;
  // Peaks are taken to have an exponential tail. Its scale is their mean excess over the last, here relative to the
  // first.
  const auto above = static_cast<double>(largest_.size() - 1);
  const double tail = (std::reduce(largest_.begin(), largest_.end() - 1) / above - largest_.back()) / largest_.front();
  // Both are sums over the samples, in units of the squared range. Each `tail` of headroom divides the first by e.
  const double clipping = kClippedElements * 2 * tail * tail, rounding = elements_ / (255 * 255 * 12);
  return std::min(1 + tail * std::log(std::max(clipping / (kAllowedClipping * rounding), 1.0)), kMostHeadroom);
}

}  // namespace kiln
