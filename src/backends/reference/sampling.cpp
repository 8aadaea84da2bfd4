// GridSample and RoiAlign, which read an image at coordinates that are data.
#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.hpp"
#include "backends/reference/resampling.hpp"
#include "support/format.hpp"

namespace kiln::reference {
namespace {

double reflect_into(double x, double low, double high) {
  if (x >= low && x <= high) return x;
  const double span = high - low;
  if (span == 0) return low;
  const double phase = std::fmod(std::fabs(x - low), 2 * span);
  return low + (phase <= span ? phase : 2 * span - phase);
}

/// Every pairing of `outer` with a tap of the next axis, which has `size` pixels.
Taps cross_taps(const Taps& outer, std::span<const Tap> inner, std::int64_t size) {
  Taps taps;
  for (const Tap& a : outer) {
    for (const Tap& b : inner) taps.push_back({a.position * size + b.position, a.weight * b.weight});
  }
  return taps;
}

/// For each bin along one side of a box, the two taps of each of its samples.
std::vector<Taps> bin_taps(const op::RoiAlign& op, double from, double to, std::int64_t bins, std::int64_t pixels) {
  const BoxSide side(op, from, to, bins, pixels);
  std::vector<Taps> table(bins);
  for (std::int64_t bin = 0; bin < bins; ++bin) {
    for (std::int64_t sample = 0; sample < side.samples(); ++sample) {
      for (const Tap& tap : side.taps(bin, sample)) table[bin].push_back(tap);
    }
  }
  return table;
}

}  // namespace

GridTaps grid_taps(const op::GridSample& op, double coordinate, std::int64_t pixels) {
  const double last = static_cast<double>(pixels - 1), margin = op.align_corners ? 0 : 0.5;
  const auto pad = [&](double x) {
    if (op.padding == GridPadding::kZeros || (x >= -margin && x <= last + margin)) return x;
    return op.padding == GridPadding::kBorder ? std::clamp(x, 0.0, last) : reflect_into(x, -margin, last + margin);
  };
  if (pixels == 0) return {};
  double x = (coordinate + 1) / 2 * (last + 2 * margin) - margin;
  x = pad(op.interpolation == Interpolation::kNearest ? std::nearbyint(x) : x);

  GridTaps taps = {};
  const int radius = op.interpolation == Interpolation::kCubic ? 2 : 1;
  for (int step = 1 - radius; step <= radius; ++step) {
    const double position = std::floor(x) + step, source = pad(position);
    const double weight = filter_weight(op.interpolation, position - x, -0.75);
    if (weight != 0 && source >= 0 && source <= last)
      taps.taps[taps.count++] = {static_cast<std::int64_t>(source), weight};
  }
  return taps;
}

BoxSide::BoxSide(const op::RoiAlign& op, double from, double to, std::int64_t bins, std::int64_t pixels)
    : start_(from * op.spatial_scale - (op.half_pixel ? 0.5 : 0)), pixels_(pixels) {
  const double extent = (to - from) * op.spatial_scale;
  bin_size_ = (op.half_pixel ? extent : std::max(extent, 1.0)) / static_cast<double>(bins);
  const double samples = op.sampling_ratio > 0 ? static_cast<double>(op.sampling_ratio) : std::ceil(bin_size_);
  constexpr double kMostSamples = 1 << 14;
  if (samples > kMostSamples) refuse("a box from {} to {} is far larger than any image", from, to);
  samples_ = samples > 0 ? static_cast<std::int64_t>(samples) : 0;
}

std::array<Tap, 2> BoxSide::taps(std::int64_t bin, std::int64_t sample) const {
  const double last = static_cast<double>(pixels_ - 1);
  const double within = (static_cast<double>(sample) + 0.5) / static_cast<double>(samples_);
  const double x = start_ + (static_cast<double>(bin) + within) * bin_size_;
  const double presence = x >= -1 && x <= last + 1 ? 1 : 0, inside = presence ? std::clamp(x, 0.0, last) : 0;
  const auto low = static_cast<std::int64_t>(inside);
  const double fraction = inside - static_cast<double>(low);
  return {{{low, presence * (1 - fraction)}, {std::min(low + 1, pixels_ - 1), presence * fraction}}};
}

void compute(const op::GridSample& op, const Invocation& call) {
  const Ints& shape = call.in[0].shape;
  const std::vector<double> x = load<double>(call.in[0]), grid = load<double>(call.in[1]);
  const int axes = rank_of(call.in[0]) - 2;
  const std::int64_t channels = shape.back(), points = call.out[0].size() / channels;
  std::vector<double> y(points * channels);
  for (std::int64_t point = 0; point < points; ++point) {
    Taps taps = {{point / (points / shape[0]), 1}};
    // A grid lists the innermost axis first.
    for (int axis = 1; axis <= axes; ++axis) {
      taps = cross_taps(taps, grid_taps(op, grid[(point + 1) * axes - axis], shape[axis]).all(), shape[axis]);
    }
    for (const Tap& tap : taps) {
      for (std::int64_t c = 0; c < channels; ++c)
        y[point * channels + c] += tap.weight * x[tap.position * channels + c];
    }
  }
  store(y, call.out[0]);
}

// As in ONNX, Max takes the largest weighted tap, not the largest interpolated sample.
void compute(const op::RoiAlign& op, const Invocation& call) {
  const Ints& shape = call.in[0].shape;
  const std::int64_t height = shape[1], width = shape[2], channels = shape[3];
  if (height == 0 || width == 0) refuse("the image {} has no pixels", to_string(shape));
  const std::vector<double> x = load<double>(call.in[0]), boxes = load<double>(call.in[1]);
  std::vector<double> y;
  const double* box = boxes.data();
  for (const std::int64_t image : load<std::int64_t>(call.in[2])) {
    if (image < 0 || image >= shape[0]) refuse("batch index {} is out of range for {} images", image, shape[0]);
    const std::vector<Taps> columns = bin_taps(op, box[0], box[2], op.width, width);
    for (const Taps& row : bin_taps(op, box[1], box[3], op.height, height)) {
      for (const Taps& column : columns) {
        const Taps taps = cross_taps(cross_taps({{image, 1}}, row, height), column, width);
        const double samples = std::max(static_cast<double>(taps.size()) / 4, 1.0);
        for (std::int64_t c = 0; c < channels; ++c) {
          double sum = 0, largest = taps.empty() ? 0 : -INFINITY;
          for (const Tap& tap : taps) {
            const double term = tap.weight * x[tap.position * channels + c];
            sum += term;
            largest = larger(largest, term);
          }
          y.push_back(op.fn == PoolFn::kMax ? largest : sum / samples);
        }
      }
    }
    box += 4;
  }
  store(y, call.out[0]);
}

}  // namespace kiln::reference
