#include "inspection/tensor_error.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

namespace kiln {
namespace {

/// Elements in the wrong order give an error near 1 or above.
constexpr double kMisorderedError = 0.5;
/// With fewer, a line through a channel's points would hide their error.
constexpr std::int64_t kLeastPointsToFit = 32;

/// Maps each channel's integers by the line that brings them nearest to `expected`.
void fit_channels(const std::vector<double>& expected, std::vector<double>& actual, std::size_t channels) {
  const std::size_t rows = actual.size() / channels;
  for (std::size_t channel = 0; channel < channels; ++channel) {
    double x = 0, y = 0, xx = 0, xy = 0;
    for (std::size_t at = channel; at < actual.size(); at += channels) {
      x += actual[at];
      y += expected[at];
      xx += actual[at] * actual[at];
      xy += actual[at] * expected[at];
    }
    const auto count = static_cast<double>(rows);
    const double spread = count * xx - x * x, slope = spread > 0 ? (count * xy - x * y) / spread : 0;
    for (std::size_t at = channel; at < actual.size(); at += channels)
      actual[at] = slope * actual[at] + (y - slope * x) / count;
  }
}

/// With `channels`, the actual values are integers on unknown scales.
double relative_error(const std::vector<double>& expected, std::vector<double> actual, std::size_t channels) {
  if (channels > 0) fit_channels(expected, actual, channels);
  double errors = 0, norm = 0;
  for (std::size_t at = 0; at < actual.size(); ++at) {
    // An attention mask's -inf or -1e38 may be any value that has the same effect.
    if (expected[at] == actual[at] || (expected[at] < -1e8 && actual[at] < -1e4)) {
      norm += std::abs(expected[at]) < 1e8 ? expected[at] * expected[at] : 0;
    } else if (!std::isnan(expected[at]) || !std::isnan(actual[at])) {
      errors += (actual[at] - expected[at]) * (actual[at] - expected[at]);
      norm += expected[at] * expected[at];
    }
  }
  return std::isfinite(errors) ? std::sqrt(norm > 0 ? errors / norm : errors) : HUGE_VAL;
}

Tensor with_channels_last(const Tensor& tensor) {
  TensorView view = tensor.view();
  view.strides = dense_strides(view.shape);
  std::rotate(view.shape.begin() + 1, view.shape.begin() + 2, view.shape.end());
  std::rotate(view.strides.begin() + 1, view.strides.begin() + 2, view.strides.end());
  return Tensor::copy_of(view);
}

}  // namespace

double tensor_error(const Tensor& expected, const Tensor& actual, bool same_order, bool is_scaled) {
  if (actual.size() == 0) return 0;
  const std::int64_t last = actual.shape().empty() ? 1 : actual.shape().back();
  const std::size_t channels = (is_float(actual.dtype()) && !is_scaled) || !is_float(expected.dtype()) ? 0
                               : actual.size() / last < kLeastPointsToFit                              ? 1
                                                                                                       : last;
  std::vector<double> wanted = expected.to_doubles(), got = actual.to_doubles();
  double error = relative_error(wanted, got, channels);
  if (same_order || !std::isfinite(error)) return error;
  if (expected.shape().size() > 2) {
    error = std::min(error, relative_error(with_channels_last(expected).to_doubles(), got, channels));
  }
  if (error < kMisorderedError) return error;
  // In an unknown order, the sorted values still bound the error from below.
  for (std::vector<double>* values : {&wanted, &got}) {
    std::erase_if(*values, [](double value) { return std::isnan(value); });
    std::ranges::sort(*values);
  }
  return relative_error(wanted, got, std::min<std::size_t>(channels, 1));
}

}  // namespace kiln
