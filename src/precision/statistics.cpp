#include "precision/statistics.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kiln {
namespace {

/// At least half of them are in use, which leaves 8 for each 8-bit step.
constexpr std::size_t kBins = 4096;
/// Thresholds are tried this many bins apart, from the one that gives each step a bin.
constexpr std::size_t kBinStride = 16, kFewestBins = 256;
constexpr double kClippedShare = 1e-5;
/// A longer last axis is a position, such as a sample of audio, and not worth a record for each entry.
constexpr std::int64_t kMostChannels = 1 << 16;

template <class Cost>
std::size_t cheapest_bins(std::size_t used, const Cost& cost) {
  std::size_t best = used;
  double lowest = cost(used);
  for (std::size_t bins = kFewestBins; bins < used; bins += kBinStride) {
    if (const double here = cost(bins); here < lowest) {
      lowest = here;
      best = bins;
    }
  }
  return best;
}

std::size_t used_bins(const std::vector<std::int64_t>& counts) {
  return counts.rend() - std::find_if(counts.rbegin(), counts.rend(), [](std::int64_t n) { return n != 0; });
}

}  // namespace

void Interval::include(const Interval& other) {
  low = std::min(low, other.low);
  high = std::max(high, other.high);
}

void Statistics::observe(const Tensor& tensor) {
  if (tensor.size() == 0) return;
  const Tensor floats = tensor.dtype() == DType::kFloat32 ? tensor : tensor.cast(DType::kFloat32);
  const std::int64_t size = floats.size(), last = floats.shape().empty() ? 1 : floats.shape().back();
  ragged_ = ragged_ || last > kMostChannels || (rows_ > 0 && last != std::ssize(sums_));
  const std::int64_t channels = ragged_ ? 1 : last;
  lows_.resize(channels);
  highs_.resize(channels);
  sums_.resize(channels);
  squares_.resize(channels);
  float *const lows = lows_.data(), *const highs = highs_.data();
  double *const sums = sums_.data(), *const squares = squares_.data();
  for (const float *row = floats.as<float>(), *end = row + size; row != end; row += channels) {
    for (std::int64_t c = 0; c < channels; ++c) {
      const float x = std::isfinite(row[c]) ? row[c] : 0;
      lows[c] = std::min(lows[c], x);
      highs[c] = std::max(highs[c], x);
      sums[c] += x;
      squares[c] += double{x} * x;
    }
  }
  rows_ += size / channels;
  for (std::int64_t c = 0; c < channels; ++c) extremes_.include({lows[c], highs[c]});
  if (extremes_.peak() > 0) count(floats.as<float>(), size);
}

void Statistics::count(const float* elements, std::int64_t size) {
  if (counts_.empty()) {
    counts_.resize(kBins);
    bin_width_ = extremes_.peak() / (kBins - 1);
  }
  for (; extremes_.peak() >= bin_width_ * kBins; bin_width_ *= 2) {
    for (std::size_t i = 0; i < kBins; ++i) counts_[i] = i < kBins / 2 ? counts_[2 * i] + counts_[2 * i + 1] : 0;
  }
  const double per_bin = 1 / bin_width_;
  std::int64_t* const counts = counts_.data();
  for (std::int64_t i = 0; i < size; ++i) {
    const double position = std::abs(elements[i]) * per_bin;
    if (position < kBins) counts[static_cast<int>(position)] += elements[i] != 0;
  }
}

Interval Statistics::range(std::string_view method) const {
  if (counts_.empty() || method == "minmax") return extremes_;
  const std::size_t bins = method == "percentile" ? percentile_bins()
                           : method == "mse"      ? least_squares_bins()
                                                  : entropy_bins();
  const double limit = static_cast<double>(bins) * bin_width_;
  return {std::max(extremes_.low, -limit), std::min(extremes_.high, limit)};
}

std::vector<ChannelStatistics> Statistics::channels() const {
  std::vector<ChannelStatistics> result;
  for (std::size_t c = 0; c < sums_.size() && !ragged_; ++c) {
    const double mean = sums_[c] / static_cast<double>(rows_), square = squares_[c] / static_cast<double>(rows_);
    result.push_back({{lows_[c], highs_[c]}, mean, std::max(square - mean * mean, 0.0)});
  }
  return result;
}

double Statistics::step_in_bins(std::size_t bins) const {
  const auto kept = static_cast<double>(bins);
  return (std::min(kept, extremes_.high / bin_width_) + std::min(kept, -extremes_.low / bin_width_)) / 255;
}

std::size_t Statistics::percentile_bins() const {
  double allowed = kClippedShare * std::accumulate(counts_.begin(), counts_.end(), 0.0);
  std::size_t bins = kBins;
  while (bins > 1 && (allowed -= static_cast<double>(counts_[bins - 1])) >= 0) --bins;
  return bins;
}

std::size_t Statistics::least_squares_bins() const {
  return cheapest_bins(used_bins(counts_), [&](std::size_t bins) {
    const double step = step_in_bins(bins);
    double squares = 0;
    for (std::size_t i = 0; i < kBins; ++i) {
      const double beyond = static_cast<double>(i) + 0.5 - static_cast<double>(bins);
      squares += static_cast<double>(counts_[i]) * (i < bins ? step * step / 12 : beyond * beyond);
    }
    return squares;
  });
}

/// The Kullback-Leibler divergence between the clipped histogram and its 8-bit image.
std::size_t Statistics::entropy_bins() const {
  std::vector<double> counts(counts_.begin(), counts_.end());
  // The spike at zero is kept exactly whatever the range, and would drown everything else.
  counts[0] = std::min(counts[0], counts[1]);
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  return cheapest_bins(used_bins(counts_), [&](std::size_t bins) {
    const double inside = std::accumulate(counts.begin(), counts.begin() + bins, 0.0);
    if (inside < 0.9 * total) return HUGE_VAL;
    const auto levels = static_cast<std::size_t>(std::max(1.0, static_cast<double>(bins) / step_in_bins(bins)));
    const auto clipped = [&](std::size_t i) { return counts[i] + (i + 1 == bins ? total - inside : 0); };
    double divergence = 0;
    for (std::size_t level = 0; level < levels; ++level) {
      const std::size_t first = level * bins / levels, last = (level + 1) * bins / levels;
      double mass = 0, occupied = 0;
      for (std::size_t i = first; i < last; ++i) {
        mass += counts[i];
        occupied += clipped(i) > 0;
      }
      for (std::size_t i = first; i < last; ++i) {
        const double p = clipped(i) / total, q = std::max(mass, 0.5) / occupied / inside;
        if (p > 0) divergence += p * std::log(p / q);
      }
    }
    return divergence;
  });
}

}  // namespace kiln
