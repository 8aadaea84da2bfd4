// Resizing, sampling at coordinates, and box selection.
#include <algorithm>
#include <cmath>

#include "ir/limits.hpp"
#include "ir/size_arithmetic.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

/// Scales that only the run knows are read as sizes, in units of 1 / kScaleUnit.
constexpr std::int64_t kScaleUnit = std::int64_t{1} << 40;

/// floor(size * scale), where the product is rounded to float32: 0.7 of 10 is 7, and 1.3 of 90 is 116.
Dim scaled_size(const Dim& size, double scale) {
  if (!(scale > 1e-9 && scale < 1e9)) refuse("the scale {} is out of range", scale);
  // A plain fraction keeps algebra on sizes open. It agrees unless the float is so far below it that rounding can show.
  for (std::int64_t denominator = 1; denominator <= 1000 && !size.is_constant(); ++denominator) {
    const double numerator = std::round(scale * static_cast<double>(denominator));
    const double fraction = numerator / static_cast<double>(denominator);
    if (static_cast<float>(fraction) == static_cast<float>(scale) && fraction - scale < fraction * 0x1p-25) {
      return floor_div(size * static_cast<std::int64_t>(numerator), denominator);
    }
  }
  const int bits = std::max(23 - std::ilogb(scale), 0);
  return scale_in_float(size, std::llround(std::ldexp(scale, bits)), std::int64_t{1} << bits);
}

/// A vector of scales as numerators and denominators.
std::pair<Shape, Shape> scale_quotients(Builder& b, Value scales) {
  if (auto from_sizes = float_size_quotients(scales)) return *from_sizes;
  std::pair<Shape, Shape> all;
  if (scales.as<op::Concat>()) {
    for (const Value part : scales.node().inputs) {
      const auto [numerators, denominators] = scale_quotients(b, part);
      all = {joined(all.first, numerators), joined(all.second, denominators)};
    }
    return all;
  }
  // What is read is the distance from 1, so that tuning, which guesses a small number, meets sizes that fit the model.
  const Value units = cast(b, mul(b, cast(b, scales, DType::kFloat32), static_cast<double>(kScaleUnit)), DType::kInt64);
  for (const Dim& excess : b.dims(sub(b, units, dim_scalar(b, kScaleUnit)))) {
    b.require(1, Relation::kLessEqual, excess + kScaleUnit, "a scale must be positive");
    all.first.push_back(excess + kScaleUnit);
    all.second.emplace_back(kScaleUnit);
  }
  return all;
}

Value resize_by_quotients(Builder& b, op::Resize resize, Value x, const Ints& axes, const Shape& numerators,
                          const Shape& denominators) {
  resize.shape = x.shape();
  resize.scale_numerators = resize.scale_denominators = Shape(x.shape().size(), 1);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (numerators[i] == denominators[i]) continue;
    resize.shape[axes[i]] = scale_in_float(x.dim(axes[i]), numerators[i], denominators[i]);
    resize.scale_numerators[axes[i]] = numerators[i];
    resize.scale_denominators[axes[i]] = denominators[i];
  }
  return b.add(resize, {x});
}

/// With `by_direction` it first shrinks and then grows, since only the run knows which an axis does.
Value resize_by_open_scales(Builder& b, op::Resize resize, Value x, const Ints& axes, Value scales, bool by_direction) {
  auto [numerators, denominators] = scale_quotients(b, reshape(b, scales, {std::ssize(axes)}));
  if (by_direction) {
    Shape shrinking;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      shrinking.push_back(min(numerators[i], denominators[i]));
      numerators[i] = max(numerators[i], denominators[i]);
    }
    resize.rounding = NearestRounding::kCeil;
    x = resize_by_quotients(b, resize, x, axes, shrinking, denominators);
    resize.rounding = NearestRounding::kFloor;
  }
  return resize_by_quotients(b, resize, x, axes, numerators, denominators);
}

bool has_elements(Value x) { return x && product(x.shape()) != 0; }

void set_sizes(op::Resize& resize, const Call& c, const Ints& axes) {
  const int policy = c.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  const Shape sizes = policy == 0 ? c.dims(3, 0) : to_shape(c.known(3).to_ints());
  expect_count(sizes.size(), axes.size(), "sizes");
  double common = policy == 1 ? kInfinity : 0;
  for (std::size_t i = 0; i < axes.size() && policy != 0; ++i) {
    const double scale = static_cast<double>(sizes[i].value()) / static_cast<double>(c[0].dim(axes[i]).value());
    common = policy == 1 ? std::min(common, scale) : std::max(common, scale);
  }
  if (!std::isfinite(common)) refuse("an empty image has no aspect ratio");
  for (std::size_t i = 0; i < axes.size(); ++i) {
    Dim& size = resize.shape[axes[i]];
    size = policy == 0 ? sizes[i] : std::llround(common * static_cast<double>(size.value()));
    resize.scales[axes[i]] = common;
  }
}

Value resize_op(Builder& b, const Call& c) {
  const Value x = c[0];
  const bool legacy = c.opset() < 11;
  const Ints axes = ordered_axes(c.integers("axes", axis_range(0, x.rank())), x.rank());
  op::Resize resize{x.shape(), std::vector<double>(x.shape().size(), 0)};
  resize.interpolation = static_cast<Interpolation>(
      c.text("mode", "") == "bilinear" ? 1 : c.choice("mode", {"nearest", "linear", "cubic"}));
  resize.coordinates = static_cast<ResizeCoordinates>(c.choice(
      "coordinate_transformation_mode", {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                         "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}));
  resize.rounding = static_cast<NearestRounding>(
      c.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
  resize.cubic_a = c.real("cubic_coeff_a", -0.75);
  resize.exclude_outside = c.flag("exclude_outside");
  resize.antialias = c.flag("antialias");
  resize.extrapolation = c.real("extrapolation_value", 0);
  if (legacy) resize.coordinates = ResizeCoordinates::kAsymmetric;
  if (resize.coordinates == ResizeCoordinates::kCropAndResize) {
    const std::vector<double> roi = c.known(1).to_doubles();
    expect_count(roi.size(), 2 * axes.size(), "roi");
    resize.roi.assign(x.shape().size(), 0);
    resize.roi.resize(2 * x.shape().size(), 1);
    for (std::size_t i = 0; i < axes.size(); ++i) {
      resize.roi[axes[i]] = roi[i];
      resize.roi[axes[i] + x.rank()] = roi[i + axes.size()];
    }
  }
  if (has_elements(c.optional(3))) {
    set_sizes(resize, c, axes);
    return b.add(resize, {x});
  }
  // Before opset 11, the nearest neighbour lies above on an axis that shrinks, and below on one that grows.
  const bool by_direction = legacy && resize.interpolation == Interpolation::kNearest;
  const std::size_t operand = legacy ? 1 : 2;
  if (legacy) resize.rounding = NearestRounding::kFloor;
  if (!c.has("scales") && !b.known_value(c[operand])) {
    return resize_by_open_scales(b, resize, x, axes, c[operand], by_direction && c.node().op != "Upsample");
  }
  const std::vector<double> scales = c.has("scales") ? c.reals("scales") : c.known(operand).to_doubles();
  expect_count(scales.size(), axes.size(), "scales");
  Value y = x;
  for (const bool shrinking : {true, false}) {
    resize.scales.assign(x.shape().size(), 0);
    bool resizes = false;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      if (shrinking != (by_direction && scales[i] < 1)) continue;
      resize.shape[axes[i]] = scaled_size(x.dim(axes[i]), scales[i]);
      resize.scales[axes[i]] = scales[i];
      resizes = resizes || scales[i] != 1 || !resize.roi.empty();
    }
    if (legacy) resize.rounding = shrinking ? NearestRounding::kCeil : NearestRounding::kFloor;
    if (resizes) y = b.add(resize, {y});
  }
  return y;
}

Value grid_sample_op(Builder& b, const Call& c) {
  using enum Interpolation;
  constexpr Interpolation kModes[] = {kLinear, kLinear, kNearest, kCubic, kCubic};
  const op::GridSample sample{kModes[c.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"})],
                              static_cast<GridPadding>(c.choice("padding_mode", {"zeros", "border", "reflection"})),
                              c.flag("align_corners")};
  expect_rank(c[0], 3, kMaxRank, "the input");
  return to_channels_first(b, b.add(sample, {to_channels_last(b, c[0]), c[1]}));
}

Value affine_grid_op(Builder& b, const Call& c) {
  const Value theta = widen(b, c[0]);
  const Shape size = c.dims(1, 0);
  if (size.size() != 4 && size.size() != 5) refuse("size must have 4 or 5 entries, not {}", size.size());
  expect_rank(theta, 3, "theta");
  const Shape spatial(size.begin() + 2, size.end());
  const int rank = static_cast<int>(spatial.size());
  const bool corners = c.flag("align_corners");
  std::vector<Value> coordinates;
  for (int i = rank - 1; i >= 0; --i) {
    const Value from_centre = sub(b, mul(b, counting(b, spatial[i], i, rank), 2.0), dim_scalar(b, spatial[i] - 1));
    const Value span = cast(b, dim_scalar(b, corners ? max(spatial[i] - 1, 1) : spatial[i]), theta.dtype());
    coordinates.push_back(expand(b, divide(b, cast(b, from_centre, theta.dtype()), span), spatial));
  }
  coordinates.push_back(full(b, theta.dtype(), spatial, 1));
  const Value points = reshape(b, stack(b, coordinates, rank), {1, product(spatial), rank + 1});
  const Value grid = b.add(op::MatMul{true}, {points, theta});
  return cast(b, reshape(b, grid, joined(joined({theta.dim(0)}, spatial), {rank})), c[0].dtype());
}

Value roi_align_op(Builder& b, const Call& c) {
  expect_rank(c[0], 4, "the input");
  const op::RoiAlign align{
      c.choice("mode", {"avg", "max"}) == 0 ? PoolFn::kAverage : PoolFn::kMax,
      c.positive("output_height", 1),
      c.positive("output_width", 1),
      std::max<std::int64_t>(c.integer("sampling_ratio", 0), 0),
      c.real("spatial_scale", 1),
      c.opset() >= 16 && c.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0};
  return to_channels_first(b, b.add(align, {to_channels_last(b, c[0]), c[1], c[2]}));
}

Value non_max_suppression_op(Builder& b, const Call& c) {
  const auto setting = [&](std::size_t index, DType dtype, double fallback) {
    return has_elements(c.optional(index)) ? c.scalar(index) : scalar(b, dtype, fallback);
  };
  return b.add(op::NonMaxSuppression{b.fresh_symbol("boxes"), c.flag("center_point_box")},
               {c[0], c[1], setting(2, DType::kInt64, 0), setting(3, DType::kFloat32, 0),
                setting(4, DType::kFloat32, -kInfinity)});
}

}  // namespace

Rules sampling_rules() {
  return {
      {"Resize", resize_op,
       "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
       "keep_aspect_ratio_policy mode nearest_mode"},
      {"Upsample", resize_op, "mode scales"},
      {"GridSample", grid_sample_op, "align_corners mode padding_mode"},
      {"com.microsoft.GridSample", grid_sample_op, "align_corners mode padding_mode"},
      {"AffineGrid", affine_grid_op, "align_corners"},
      {"RoiAlign", roi_align_op,
       "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale"},
      {"NonMaxSuppression", non_max_suppression_op, "center_point_box"},
  };
}

}  // namespace kiln::onnx
