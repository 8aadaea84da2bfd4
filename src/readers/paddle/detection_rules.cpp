// What PaddleDetection's single-stage detectors end in, and RoiAlign.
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

  const Value cells = cast(
      b,
      stack(b, {expand(b, counting(b, width), {height, width}), expand(b, counting(b, height, 0, 2), {height, width})},
            2),
      dtype);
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
      {"multiclass_nms3", multiclass_nms_rule, "BBoxes Scores RoisNum > Out Index NmsRoisNum"},
  };
}

}  // namespace kiln::paddle
