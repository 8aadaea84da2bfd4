// Resize, one axis after another.
#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.hpp"
#include "backends/reference/resampling.hpp"
#include "support/format.hpp"

namespace kiln::reference {
namespace {

/// One axis's scale stays a fraction, so that a coordinate that should be whole or a tie is exactly that.
struct ResizeAxis {
  double in, out, numerator, denominator, roi_start = 0, roi_end = 1;
  /// Runtimes divide by a stated scale in float32, which decides between two neighbours: 11 / 1.1f is 10.
  bool rounds = false;

  ResizeAxis(const op::Resize& op, int axis, std::int64_t in_size, std::int64_t out_size)
      : in(static_cast<double>(in_size)), out(static_cast<double>(out_size)), numerator(out), denominator(in) {
    if (!op.scales.empty() && op.scales[axis] != 0) {
      numerator = op.scales[axis], denominator = 1;
      rounds = op.interpolation == Interpolation::kNearest;
    }
    if (!op.roi.empty()) roi_start = op.roi[axis], roi_end = op.roi[op.roi.size() / 2 + axis];
  }

  double unscaled(double x) const { return rounds ? static_cast<float>(x / numerator) : x * denominator / numerator; }

  double source_of(ResizeCoordinates coordinates, double x) const {
    using enum ResizeCoordinates;
    // clang-format off
    switch (coordinates) {
      case kHalfPixel: return unscaled(x + 0.5) - 0.5;
      case kHalfPixelSymmetric: return (in - unscaled(out)) / 2 + unscaled(x + 0.5) - 0.5;
      case kPytorchHalfPixel: return out == 1 ? 0 : unscaled(x + 0.5) - 0.5;
      case kAlignCorners: return out == 1 ? 0 : x * (in - 1) / (out - 1);
      case kAsymmetric: return unscaled(x);
      case kTfHalfPixelForNearest: return unscaled(x + 0.5);
      case kCropAndResize: break;
    }
    // clang-format on
    const double extent = (roi_end - roi_start) * (in - 1);
    return roi_start * (in - 1) + (out == 1 ? extent / 2 : x * extent / (out - 1));
  }
};

/// With `is_rounded`, a millionth from a tie counts as one, as it does in ONNX Runtime.
double round_coordinate(NearestRounding rounding, double x, bool is_rounded) {
  if (const double tie = std::floor(x) + 0.5; is_rounded && std::abs(x - tie) <= 1e-6) x = tie;
  if (rounding == NearestRounding::kRoundPreferFloor) return std::ceil(x - 0.5);
  if (rounding == NearestRounding::kRoundPreferCeil) return std::floor(x + 0.5);
  return rounding == NearestRounding::kFloor ? std::floor(x) : std::ceil(x);
}

Taps blend_taps(const op::Resize& op, const ResizeAxis& axis, double x) {
  // Antialiasing stretches the filter by the factor by which the axis shrinks.
  const double stretch = op.antialias ? std::max(axis.unscaled(1), 1.0) : 1;
  const double radius = (op.interpolation == Interpolation::kCubic ? 2 : 1) * stretch;
  Taps taps;
  double total = 0;
  for (double position = std::floor(x - radius) + 1; position < x + radius; ++position) {
    const double weight = filter_weight(op.interpolation, (position - x) / stretch, op.cubic_a);
    const double inside = std::clamp(position, 0.0, axis.in - 1);
    if (weight == 0 || (op.exclude_outside && inside != position)) continue;
    taps.push_back({static_cast<std::int64_t>(inside), weight});
    total += weight;
  }
  if (taps.empty()) return {{0, 0}};
  if ((op.antialias || op.exclude_outside) && total != 0) {
    for (Tap& tap : taps) tap.weight /= total;
  }
  return taps;
}

Tensor blend_axis(const Tensor& x, int axis, const std::vector<Taps>& table, double extrapolation) {
  Ints shape = x.shape();
  const std::int64_t in = shape[axis], outer = count_between(shape, 0, axis);
  const std::int64_t inner = count_between(shape, axis + 1, static_cast<int>(shape.size()));
  shape[axis] = std::ssize(table);
  Tensor y(DType::kFloat64, shape);
  double* row = y.as<double>();
  for (std::int64_t i = 0; i < outer; ++i) {
    for (const Taps& taps : table) {
      std::fill_n(row, inner, taps.empty() ? extrapolation : 0);
      for (const Tap& tap : taps) {
        const double* source = x.as<double>() + (i * in + tap.position) * inner;
        for (std::int64_t j = 0; j < inner; ++j) row[j] += tap.weight * source[j];
      }
      row += inner;
    }
  }
  return y;
}

}  // namespace

double filter_weight(Interpolation interpolation, double distance, double a) {
  const double x = std::fabs(distance);
  if (interpolation != Interpolation::kCubic) return std::max(1 - x, 0.0);
  if (x <= 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? a * (((x - 5) * x + 8) * x - 4) : 0;
}

bool keeps_axis(const op::Resize& op, int axis, std::int64_t in, std::int64_t out) {
  const ResizeAxis geometry(op, axis, in, out);
  return in == out && geometry.numerator == geometry.denominator && geometry.roi_start == 0 && geometry.roi_end == 1;
}

std::vector<Taps> resize_taps(const op::Resize& op, int axis, std::int64_t in, std::int64_t out) {
  if (in == 0 && out > 0) refuse("axis {} has no elements to resize", axis);
  const ResizeAxis geometry(op, axis, in, out);
  const bool kept = keeps_axis(op, axis, in, out);
  std::vector<Taps> table(out);
  for (std::int64_t i = 0; i < out; ++i) {
    const double x = kept ? static_cast<double>(i) : geometry.source_of(op.coordinates, static_cast<double>(i));
    if (op.coordinates == ResizeCoordinates::kCropAndResize && !(x >= 0 && x <= geometry.in - 1)) continue;
    if (op.interpolation == Interpolation::kNearest) {
      table[i] = {{static_cast<std::int64_t>(
                       std::clamp(round_coordinate(op.rounding, x, geometry.rounds), 0.0, geometry.in - 1)),
                   1}};
    } else {
      table[i] = blend_taps(op, geometry, x);
    }
  }
  return table;
}

void compute(const op::Resize& given, const Invocation& call) {
  const op::Resize op = with_known_scales(given, call.symbols);
  const TensorView& result = call.out[0];
  const bool nearest = op.interpolation == Interpolation::kNearest;
  const Tensor fill = Tensor::from_doubles(result.dtype, {}, {op.extrapolation});
  Tensor x(nearest ? result.dtype : DType::kFloat64, call.in[0].shape);
  convert_view(call.in[0], x.view());
  for (int axis = 0; axis < rank_of(result); ++axis) {
    if (keeps_axis(op, axis, x.shape()[axis], result.shape[axis])) continue;
    const std::vector<Taps> table = resize_taps(op, axis, x.shape()[axis], result.shape[axis]);
    if (nearest) {
      Ints positions;
      for (const Taps& taps : table) positions.push_back(taps.empty() ? kFill : taps[0].position);
      x = take(x.view(), axis, positions, fill.data());
    } else {
      x = blend_axis(x, axis, table, op.extrapolation);
    }
  }
  if (!nearest && !is_float(result.dtype)) {
    for (double& value : std::span(x.as<double>(), x.size())) value = std::nearbyint(value);
  }
  convert_view(x.view(), result);
}

}  // namespace kiln::reference
