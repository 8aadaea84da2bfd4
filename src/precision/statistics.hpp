// What calibration remembers of a tensor. Its size does not grow with the data.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "kiln/tensor.hpp"

namespace kiln {

constexpr std::array<std::string_view, 4> kCalibrationMethods = {"minmax", "percentile", "mse", "entropy"};

struct Interval {
  double low = 0, high = 0;  ///< Always on either side of zero.

  double peak() const { return high > -low ? high : -low; }
  void include(const Interval& other);
  void scale(double factor) { *this = {low * factor, high * factor}; }
};

struct ChannelStatistics {
  Interval extremes;
  double mean = 0, variance = 0;
};

class Statistics {
 public:
  /// Infinities and NaN are left out. Channels are the last axis.
  void observe(const Tensor& tensor);

  const Interval& extremes() const { return extremes_; }
  /// The extremes, less the outliers that `method` would rather clip.
  Interval range(std::string_view method) const;
  /// Empty if the number of channels varied.
  std::vector<ChannelStatistics> channels() const;
  /// How many numbers each channel has had.
  std::int64_t rows() const { return rows_; }

 private:
  void count(const float* elements, std::int64_t size);
  /// Each gives the number of bins to keep.
  std::size_t percentile_bins() const;
  std::size_t least_squares_bins() const;
  std::size_t entropy_bins() const;
  /// How many bins one 8-bit step spans if `bins` are kept.
  double step_in_bins(std::size_t bins) const;

  Interval extremes_;
  std::vector<float> lows_, highs_;
  std::vector<double> sums_, squares_;
  std::int64_t rows_ = 0;
  bool ragged_ = false;
  /// A histogram of the magnitudes that are not zero. Its bins double in width as larger ones come.
  std::vector<std::int64_t> counts_;
  double bin_width_ = 0;
};

}  // namespace kiln
