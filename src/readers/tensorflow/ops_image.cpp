// Resampling and detection.
#include <cmath>
#include <limits>

#include "ir/requirement.hpp"
#include "readers/float_resize.hpp"
#include "readers/formulas.hpp"
#include "readers/tensorflow/call.hpp"

namespace kiln::tensorflow {
namespace {

Value convert_resize(Call& c) {
  const auto interpolation = static_cast<Interpolation>(c.variant);
  const bool nearest = interpolation == Interpolation::kNearest;
  const Value x = nearest ? c.in(0) : cast(c.b, c.in(0), DType::kFloat32);
  expect_rank(x, 4, "the image");
  const Shape size = c.exact_dims(1, 2, 1);
  op::Resize resize{{x.dim(0), size[0], size[1], x.dim(3)}, std::vector<double>(4, 0), interpolation};
  resize.coordinates = ResizeCoordinates::kAsymmetric;
  resize.rounding = NearestRounding::kFloor;
  if (c.def.flag("align_corners")) {
    resize.coordinates = ResizeCoordinates::kAlignCorners;
    resize.rounding = NearestRounding::kRoundPreferCeil;
  } else if (c.def.flag("half_pixel_centers")) {
    resize.coordinates = nearest ? ResizeCoordinates::kTfHalfPixelForNearest : ResizeCoordinates::kHalfPixel;
    if (interpolation == Interpolation::kCubic) {
      resize.cubic_a = -0.5;
      resize.exclude_outside = true;
    }
  }
  if (nearest) return resize_nearest_by_ratio(c.b, x, resize);
  return interpolation == Interpolation::kCubic ? resize_cubic_by_table(c.b, x, resize) : c.b.add(resize, {x});
}

Value convert_crop_and_resize(Call& c) {
  Builder& b = c.b;
  const Value images = cast(b, c.in(0), DType::kFloat32);
  const Value boxes = required(b, c.in(1), all_true(b, is_finite(b, c.in(1))), "a box to crop is not finite");
  const Shape size = c.exact_dims(3, 2, 1);
  const bool nearest = c.def.text("method") == "nearest";
  const Dim& count = boxes.dim(0);
  const auto as_float = [&](const Dim& value) { return cast(b, dim_scalar(b, value), DType::kFloat32); };
  // For each axis: the two neighbouring pixels of every sample, and the second one's share.
  struct Samples {
    Value low, high, share;
  } samples[2];
  Value inside = scalar(b, DType::kBool, 1);
  for (const int axis : {0, 1}) {
    const Value from = narrow(b, boxes, 1, axis, 1), to = narrow(b, boxes, 1, axis + 2, 1);
    const Value extent = as_float(images.dim(axis + 1) - 1);
    const Value step = divide(b, mul(b, sub(b, to, from), extent), as_float(max(size[axis] - 1, 1)));
    const Value spread =
        add(b, mul(b, from, extent), mul(b, cast(b, b.add(op::Iota{size[axis]}), DType::kFloat32), step));
    const Value centre = mul(b, mul(b, add(b, from, to), 0.5), extent);
    Value at = reshape(b, where(b, equal_to(b, as_float(size[axis]), 1.0), centre, spread),
                       {count, axis == 0 ? size[0] : 1, axis == 0 ? 1 : size[1], 1});
    const Value clamped = minimum(b, maximum(b, at, 0.0), extent);
    inside = binary(b, BinaryFn::kAnd, inside, equal_to(b, at, clamped));
    at = nearest ? unary(b, UnaryFn::kFloor, add(b, clamped, 0.5)) : clamped;
    const Value low = unary(b, UnaryFn::kFloor, at);
    samples[axis] = {cast(b, low, DType::kInt32), cast(b, unary(b, UnaryFn::kCeil, at), DType::kInt32),
                     sub(b, at, low)};
  }
  const Shape grid = {count, size[0], size[1], 1};
  const Value image = expand(b, along_axis(b, c.in(2), 0, 4), grid);
  const auto pixels = [&](Value y, Value x) {
    return b.add(op::GatherND{}, {images, concat(b, {image, expand(b, y, grid), expand(b, x, grid)}, 3)});
  };
  const auto blend = [&](Value low, Value high, int axis) {
    return add(b, low, mul(b, sub(b, high, low), samples[axis].share));
  };
  const auto row = [&](Value y) { return blend(pixels(y, samples[1].low), pixels(y, samples[1].high), 1); };
  const Value crops =
      nearest ? pixels(samples[0].low, samples[1].low) : blend(row(samples[0].low), row(samples[0].high), 0);
  return where(b, inside, crops, scalar(b, DType::kFloat32, c.def.real("extrapolation_value")));
}

/// `variant` is the op's version.
Value convert_suppression(Call& c) {
  Builder& b = c.b;
  if (c.variant == 5 && c.constant(5).to_doubles() != std::vector{0.0}) refuse("soft suppression is not supported");
  const auto as_float = [&](Value x) { return cast(b, x, DType::kFloat32); };
  const Value overlap =
      c.variant == 1 ? scalar(b, DType::kFloat32, c.def.real("iou_threshold", 0.5F)) : as_float(c.in(3));
  const Value least =
      c.variant < 3 ? scalar(b, DType::kFloat32, std::numeric_limits<float>::lowest()) : as_float(c.in(4));
  // A masked score of -inf passes no threshold, not even one of -inf. Neither does a NaN.
  const Value given = as_float(c.in(1)), scores = keep_where(b, less_than(b, -INFINITY, given), given, NAN);
  const Dim count = b.fresh_symbol("kept");
  const Value rows =
      b.add(op::NonMaxSuppression{count}, {unsqueeze(b, as_float(c.in(0)), {0}), unsqueeze(b, scores, {0, 1}),
                                           cast(b, c.in(2), DType::kInt64), overlap, least});
  const Value kept = cast(b, squeeze(b, narrow(b, rows, 1, 2, 1), {1}), DType::kInt32);
  c.results = {kept};
  if (c.variant == 5) c.results.push_back(gather(b, c.in(1), kept, 0));
  if (c.def.flag("pad_to_max_output_size")) {
    const Dim missing = c.exact_dims(2, 1, 0)[0] - count;
    for (Value& x : c.results) x = b.add(op::Pad{PadMode::kConstant, {0}, {missing}}, {x, scalar(b, x.dtype(), 0)});
  }
  c.results.push_back(dim_scalar(b, count, DType::kInt32));
  return {};
}

/// Suppresses within each class, and gives each picture's best boxes of all classes, padded with zeros.
Value convert_combined_suppression(Call& c) {
  Builder& b = c.b;
  if (c.def.flag("pad_per_class")) refuse("'pad_per_class' is not supported");
  const Value boxes = move_axis(b, c.in(0), 2, 1), scores = move_axis(b, c.in(1), 2, 1);
  const Dim &pictures = scores.dim(0), &classes = scores.dim(1), &count = scores.dim(2), &kinds = boxes.dim(1);
  const Dim most = c.exact_dims(3, 1, 1)[0];
  // Where each class has boxes of its own, each is a picture of one class.
  const Value grouped = reshape(b, scores, {pictures * kinds, kinds == Dim(1) ? classes : 1, count});
  const Value rows = b.add(
      op::NonMaxSuppression{b.fresh_symbol("kept")},
      {reshape(b, boxes, {pictures * kinds, count, 4}), grouped, cast(b, c.in(2), DType::kInt64), c.in(4), c.in(5)});
  const Value none = scalar(b, DType::kFloat32, -std::numeric_limits<double>::infinity());
  Value kept = b.add(op::ScatterND{}, {expand(b, none, grouped.shape()), rows, b.add(op::GatherND{}, {grouped, rows})});
  kept = b.add(op::Pad{PadMode::kConstant, {0, 0}, {0, most}}, {reshape(b, kept, {pictures, classes * count}), none});
  const std::vector<Value> best = b.add_multi(op::TopK{1, most}, {kept});
  const Value valid = less_than(b, none, best[0]);
  const auto or_zero = [&](Value test, Value x) { return where(b, test, x, scalar(b, x.dtype(), 0)); };
  const Value place = or_zero(valid, best[1]);
  const Value box = unsqueeze(b, binary(b, BinaryFn::kMod, place, dim_scalar(b, kinds * count)), {2});
  Value corners = b.add(op::GatherND{1}, {reshape(b, boxes, {pictures, kinds * count, 4}), box});
  if (c.def.flag("clip_boxes", true)) corners = clip(b, corners, 0, 1);
  return c.several({or_zero(unsqueeze(b, valid, {2}), corners), or_zero(valid, best[0]),
                    cast(b, divide(b, place, dim_scalar(b, count)), DType::kFloat32),
                    reduce(b, ReduceFn::kSum, cast(b, valid, DType::kInt32), {1}, false)});
}

constexpr OpRule kImageRules[] = {
    {"CombinedNonMaxSuppression", convert_combined_suppression, 0,
     "nmsed_boxes, nmsed_scores, nmsed_classes, valid_detections"},
    {"CropAndResize", convert_crop_and_resize},
    {"NonMaxSuppression", convert_suppression, 1},
    {"NonMaxSuppressionV2", convert_suppression, 2},
    {"NonMaxSuppressionV3", convert_suppression, 3},
    {"NonMaxSuppressionV4", convert_suppression, 4, "selected_indices, valid_outputs"},
    {"NonMaxSuppressionV5", convert_suppression, 5, "selected_indices, selected_scores, valid_outputs"},
    {"ResizeBicubic", convert_resize, static_cast<int>(Interpolation::kCubic)},
    {"ResizeBilinear", convert_resize, static_cast<int>(Interpolation::kLinear)},
    {"ResizeNearestNeighbor", convert_resize, static_cast<int>(Interpolation::kNearest)},
};

}  // namespace

std::span<const OpRule> image_rules() { return kImageRules; }

}  // namespace kiln::tensorflow
