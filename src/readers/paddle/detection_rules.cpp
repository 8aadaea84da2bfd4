// What PaddleDetection's single-stage detectors end in, and RoiAlign.
#include <algorithm>
#include <cmath>

#include "readers/paddle/rules.hpp"

namespace kiln::paddle {
namespace {

Value roi_align_rule(Builder& b, const Call& c) {
  const Dim boxes = c[1].dim(0);
  Value images = full(b, DType::kInt64, {boxes}, 0);
  if (c.optional(2)) {
    // A box's image is the number of images whose boxes all come before it.
    const Value ends = b.add(op::Cumulate{}, {cast(b, c[2], DType::kInt64)});
    images =
        reduce(b, ReduceFn::kSum,
               cast(b, binary(b, BinaryFn::kLessEqual, ends, counting(b, boxes, 0, 2)), DType::kInt64), {1}, false);
  } else {
    b.require(c[0].dim(0), Relation::kEqual, 1, "without each image's number of boxes there must be one image");
  }
  const op::RoiAlign align{PoolFn::kAverage,           c.integer("pooled_height"),
                           c.integer("pooled_width"),  std::max<std::int64_t>(c.integer("sampling_ratio", -1), 0),
                           c.real("spatial_scale", 1), c.flag("aligned")};
  return to_channels_first(b, b.add(align, {to_channels_last(b, c[0]), c[1], images}));
}

Values yolo_box_rule(Builder& b, const Call& c) {
  if (c.flag("iou_aware")) unsupported("iou_aware");
  expect_rank(c[0], 4, 4);
  const DType dtype = c[0].dtype();
  const std::vector<double> anchors = c.reals("anchors");
  const std::int64_t anchor_count = std::ssize(anchors) / 2;
  const Dim height = c[0].dim(2), width = c[0].dim(3), classes = c.integer("class_num");
  // [N, anchors, H, W, (x, y), (w, h), confidence, classes]
  const Values parts =
      split(b, move_axis(b, replace_axes(b, c[0], 1, 2, {anchor_count, classes + 5}), 2, -1), -1, {2, 2, 1, classes});
  const Value image = unsqueeze(b, flip(b, cast(b, c[1], dtype), {1}), {1, 2, 3});
  const Value cell_size = divide(b, image, dims_tensor(b, {width, height}, dtype));

  const Value cells = cell_coordinates(b, height, width, dtype);
  const double stretch = c.real("scale_x_y", 1);
  const Value centre =
      mul(b, add(b, affine(b, unary(b, UnaryFn::kSigmoid, parts[0]), stretch, (1 - stretch) / 2), cells), cell_size);
  const Value priors = b.literal(Tensor::from_doubles(dtype, {anchor_count, 1, 1, 2}, anchors));
  const Value half = mul(b, mul(b, unary(b, UnaryFn::kExp, parts[1]), priors),
                         mul(b, cell_size, 0.5 / c.real("downsample_ratio", 32)));
  Value low = sub(b, centre, half), high = add(b, centre, half);
  if (c.flag("clip_bbox", true)) low = maximum(b, low, 0.0), high = minimum(b, high, sub(b, image, 1.0));

  const Value confidence = unary(b, UnaryFn::kSigmoid, parts[2]);
  const Value is_kept = binary(b, BinaryFn::kLessEqual, c.real("conf_thresh", 0.01), confidence);
  Values results = {concat(b, {low, high}, -1), mul(b, confidence, unary(b, UnaryFn::kSigmoid, parts[3]))};
  for (Value& result : results)
    result = replace_axes(b, keep_where(b, is_kept, result, 0), 1, 4, {height * width * anchor_count});
  return results;
}

/// The width and height of each of a cell's prior boxes, in pixels.
std::vector<double> prior_sizes(const Call& c) {
  std::vector<double> ratios = {1}, sizes;
  for (const double ratio : c.reals("aspect_ratios")) {
    if (std::any_of(ratios.begin(), ratios.end(), [&](double known) { return std::fabs(known - ratio) < 1e-6; }))
      continue;
    ratios.push_back(ratio);
    if (c.flag("flip")) ratios.push_back(1 / ratio);
  }
  const std::vector<double> least = c.reals("min_sizes"), most = c.reals("max_sizes");
  for (std::size_t i = 0; i < least.size(); ++i) {
    const std::ptrdiff_t second = std::ssize(sizes) + 2;
    for (const double ratio : ratios)
      sizes.insert(sizes.end(), {least[i] * std::sqrt(ratio), least[i] / std::sqrt(ratio)});
    if (i >= most.size()) continue;
    sizes.insert(c.flag("min_max_aspect_ratios_order") ? sizes.begin() + second : sizes.end(), 2,
                 std::sqrt(least[i] * most[i]));
  }
  return sizes;
}

/// -> boxes and variances, both [H, W, priors, 4].
Values prior_box_rule(Builder& b, const Call& c) {
  const DType dtype = c[0].dtype();
  const std::vector<double> sizes = prior_sizes(c), steps = {c.real("step_w", 0), c.real("step_h", 0)};
  const Value image = dims_tensor(b, {c[1].dim(3), c[1].dim(2)}, dtype);
  const Value step = steps[0] == 0 || steps[1] == 0
                         ? divide(b, image, dims_tensor(b, {c[0].dim(3), c[0].dim(2)}, dtype))
                         : b.literal(Tensor::from_doubles(dtype, {2}, steps));
  const Value cells = unsqueeze(b, cell_coordinates(b, c[0].dim(2), c[0].dim(3), dtype), {2});
  const Value centre = mul(b, add(b, cells, c.real("offset", 0.5)), step);
  const Value half = mul(b, b.literal(Tensor::from_doubles(dtype, {std::ssize(sizes) / 2, 2}, sizes)), 0.5);
  const Value boxes = concat(b, {divide(b, sub(b, centre, half), image), divide(b, add(b, centre, half), image)}, -1);
  const Value variances = b.literal(Tensor::from_doubles(dtype, {4}, c.reals("variances")));
  return {c.flag("clip") ? clip(b, boxes, 0, 1) : boxes, expand(b, variances, boxes.shape())};
}

/// (priors [M, 4], their variances, changes [N, M, 4] or with axis 1 [M, N, 4]) -> boxes.
Value box_coder_rule(Builder& b, const Call& c) {
  if (c.text("code_type") != "decode_center_size") unsupported("encoding boxes, as in training,");
  const auto aligned = [&](Value rows) { return unsqueeze(b, rows, {c.integer("axis", 0)}); };
  const double extra = c.flag("box_normalized", true) ? 0 : 1;
  const Values corners = split_evenly(b, aligned(c[0]), -1, 2);
  Value changes = c.optional(1) ? mul(b, c[2], aligned(c[1])) : c[2];
  if (!c.optional(1) && !c.reals("variance").empty()) {
    changes = mul(b, changes, b.literal(Tensor::from_doubles(changes.dtype(), {4}, c.reals("variance"))));
  }
  const Values change = split_evenly(b, changes, -1, 2);
  const Value size = affine(b, sub(b, corners[1], corners[0]), 1, extra);
  const Value centre = add(b, mul(b, add(b, change[0], 0.5), size), corners[0]);
  const Value half = mul(b, unary(b, UnaryFn::kExp, change[1]), mul(b, size, 0.5));
  return concat(b, {sub(b, centre, half), affine(b, add(b, centre, half), 1, -extra)}, -1);
}

/// Makes all but the best `count` scores of each row -inf. A negative count keeps all.
Value only_best(Builder& b, Value scores, std::int64_t count) {
  if (count < 0 || provably_less_equal(scores.dim(-1), count)) return scores;
  const int axis = scores.rank() - 1;
  const Values best = b.add_multi(op::TopK{axis, min(scores.dim(-1), count)}, {scores});
  return b.add(op::ScatterElements{axis}, {full(b, scores.dtype(), scores.shape(), -INFINITY), best[1], best[0]});
}

/// The rows (image, class, box) that survive, by image, class and falling score.
Value surviving_boxes(Builder& b, const Call& c) {
  Value boxes = c[0], scores = only_best(b, c[1], c.integer("nms_top_k"));
  // Coordinates in pixels include both ends.
  if (!c.flag("normalized", true))
    boxes = add(b, boxes, b.literal(Tensor::from_doubles(boxes.dtype(), {4}, {0, 0, 1, 1})));
  const Value is_background = equal_to(b, counting(b, scores.dim(1), 1, 3), c.real("background_label", 0));
  const Value kept = b.add(op::NonMaxSuppression{b.fresh_symbol("kept")},
                           {boxes, keep_where(b, logical_not(b, is_background), scores, -INFINITY),
                            dim_scalar(b, scores.dim(2)), scalar(b, DType::kFloat32, c.real("nms_threshold", 0.3)),
                            scalar(b, DType::kFloat32, c.real("score_threshold"))});
  if (c.integer("keep_top_k") < 0) return kept;
  const Value survivors = b.add(op::ScatterND{}, {full(b, scores.dtype(), scores.shape(), -INFINITY), kept,
                                                  b.add(op::GatherND{}, {scores, kept})});
  const Value best = reshape(b, only_best(b, flatten(b, survivors, 1), c.integer("keep_top_k")), scores.shape());
  const Value is_best = less_than(b, -INFINITY, b.add(op::GatherND{}, {best, kept}));
  return gather(b, kept, squeeze(b, b.add(op::NonZero{b.fresh_symbol("best")}, {is_best}), {0}), 0);
}

/// -> rows of (class, score, box), each box's number in the batch, and each image's number of rows.
Values multiclass_nms_rule(Builder& b, const Call& c) {
  if (c[1].rank() != 3 || c.optional(2)) unsupported("a box for each class");
  if (c.real("nms_eta", 1) < 1) unsupported("an adaptive threshold");
  const Value kept = surviving_boxes(b, c);
  const Values columns = split_evenly(b, kept, 1, 3);
  const Value numbers = add(b, mul(b, columns[0], dim_scalar(b, c[0].dim(1))), columns[2]);
  const Value rows = concat(b,
                            {cast(b, columns[1], c[1].dtype()), unsqueeze(b, b.add(op::GatherND{}, {c[1], kept}), {1}),
                             b.add(op::GatherND{}, {flatten(b, c[0], 2), numbers})},
                            1);
  const Value owners = cast(b, equal_to(b, columns[0], counting(b, c[0].dim(0))), DType::kInt32);
  return {rows, cast(b, numbers, DType::kInt32), reduce(b, ReduceFn::kSum, owners, {0}, false)};
}

}  // namespace

std::vector<Rule> detection_rules() {
  return {
      {"roi_align", roi_align_rule, "X ROIs RoisNum"},
      {"yolo_box", yolo_box_rule, "X ImgSize > Boxes Scores"},
      {"prior_box", prior_box_rule, "Input Image > Boxes Variances"},
      {"box_coder", box_coder_rule, "PriorBox PriorBoxVar TargetBox > OutputBox"},
      {"multiclass_nms3", multiclass_nms_rule, "BBoxes Scores RoisNum > Out Index NmsRoisNum"},
  };
}

}  // namespace kiln::paddle
