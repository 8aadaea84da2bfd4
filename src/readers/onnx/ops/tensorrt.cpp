// TensorRT's plugins for non-maximum suppression.
#include <cmath>

#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

/// An attribute that tools write as an int or a float, alone or in a list of one.
double plugin_number(const Call& c, std::string_view name, std::optional<double> fallback = {}) {
  const Attribute* attribute = find_attribute(c.attributes(), name);
  const std::int64_t kind = attribute ? attribute->proto.integer(kAttributeKind) : std::int64_t{kFloatKind};
  if (kind == kIntKind) return static_cast<double>(c.integer(name));
  if (kind != kIntsKind && kind != kFloatsKind) return c.real(name, fallback);
  expect_count(kind == kIntsKind ? c.integers(name).size() : c.reals(name).size(), 1, name);
  return kind == kIntsKind ? static_cast<double>(c.integers(name)[0]) : c.reals(name)[0];
}

std::int64_t plugin_count(const Call& c, std::string_view name) {
  const double count = plugin_number(c, name);
  if (!(count >= 1 && count <= INT32_MAX)) refuse("the attribute '{}' must be a positive size, not {}", name, count);
  return static_cast<std::int64_t>(count);
}

/// The threshold that a value exceeds where it reaches `threshold`.
double just_below(double threshold) { return std::nextafter(static_cast<float>(threshold), -INFINITY); }

/// Boxes as [B, N, 1 or C, 4].
Value plugin_boxes(Builder& b, Value boxes) {
  expect_rank(boxes, 3, 4, "the boxes");
  return cast(b, boxes.rank() == 3 ? unsqueeze(b, boxes, {2}) : boxes, DType::kFloat32);
}

/// Scores as [B, N, C].
Value plugin_scores(Builder& b, Value scores) {
  expect_rank(scores, 3, 4, "the scores");
  return cast(b, scores.rank() == 4 ? squeeze(b, scores, {3}) : scores, DType::kFloat32);
}

/// Corners with the lower one first, and the upper one moved out by `margin`.
Value ordered_corners(Builder& b, Value boxes, double margin = 0) {
  const Values corners = split_evenly(b, boxes, -1, 2);
  return concat(b, {minimum(b, corners[0], corners[1]), affine(b, maximum(b, corners[0], corners[1]), 1, margin)}, -1);
}

/// The boxes that suppression keeps. Its results are zeros after the last of them.
class Detections {
 public:
  Detections(Builder& b, const op::SelectBoxes& select, Value corners, Value scores, double background)
      : b_(b), classes_(dim_scalar(b, max(scores.dim(2), 1))) {
    if (background >= 0) {
      const Value is_object = logical_not(b, equal_to(b, counting(b, scores.dim(2)), background));
      scores = keep_where(b, is_object, scores, -kInfinity);
    }
    const Value selected = b.add(select, {corners, scores});
    found_ = less_than(b, -1.0, selected);
    positions_ = maximum(b, selected, 0.0);
  }

  Value count() const { return reduce(b_, ReduceFn::kSum, cast(b_, found_, DType::kInt32), {1}, true); }
  Value or_else(Value x, double padding) const {
    return keep_where(b_, x.rank() == 3 ? unsqueeze(b_, found_, {2}) : found_, x, padding);
  }
  // These leave the padding to `or_else`.
  Value labels() const { return binary(b_, BinaryFn::kMod, positions_, classes_); }
  Value scores(Value all) const { return b_.add(op::GatherElements{1}, {flatten(b_, all, 1), positions_}); }
  Value boxes(Value all) const {
    const Value shape = binary(b_, BinaryFn::kMod, positions_, dim_scalar(b_, max(all.dim(2), 1)));
    return b_.add(op::GatherND{1}, {all, stack(b_, {divide(b_, positions_, classes_), shape}, 2)});
  }

 private:
  Builder& b_;
  Value classes_, found_, positions_;
};

/// EfficientNMS's boxes as corners. With anchors, the boxes are offsets from those.
Value decoded_corners(Builder& b, const Call& c) {
  const Value boxes = plugin_boxes(b, c[0]), anchors = c.optional(2) ? plugin_boxes(b, c[2]) : Value();
  if (plugin_number(c, "box_coding", 0) == 0) {
    return anchors ? add(b, ordered_corners(b, boxes), ordered_corners(b, anchors)) : boxes;
  }
  Values parts = split_evenly(b, boxes, -1, 2);
  if (anchors) {
    const Values anchor = split_evenly(b, anchors, -1, 2);
    parts = {add(b, mul(b, parts[0], anchor[1]), anchor[0]), mul(b, unary(b, UnaryFn::kExp, parts[1]), anchor[1])};
  }
  const Value half = mul(b, parts[1], 0.5);
  return concat(b, {sub(b, parts[0], half), add(b, parts[0], half)}, -1);
}

Items efficient_nms_op(Builder& b, const Call& c) {
  const Value corners = decoded_corners(b, c), scores = plugin_scores(b, c[1]);
  const bool has_logits = plugin_number(c, "score_activation", 0) != 0;
  double threshold = plugin_number(c, "score_threshold");
  if (has_logits) threshold = threshold <= 0 ? -kInfinity : std::log(threshold / (1 - threshold));
  const op::SelectBoxes select{plugin_count(c, "max_output_boxes"), just_below(threshold),
                               just_below(plugin_number(c, "iou_threshold")),
                               plugin_number(c, "class_agnostic", 0) != 0};
  const Detections kept(b, select, corners, scores, plugin_number(c, "background_class", -1));
  const Value best = has_logits ? unary(b, UnaryFn::kSigmoid, kept.scores(scores)) : kept.scores(scores);
  return {kept.count(), cast(b, kept.or_else(kept.boxes(corners), 0), c[0].dtype()),
          cast(b, kept.or_else(best, 0), c[0].dtype()), cast(b, kept.or_else(kept.labels(), 0), DType::kInt32)};
}

Items batched_nms_op(Builder& b, const Call& c) {
  const Value corners = plugin_boxes(b, c[0]), scores = plugin_scores(b, c[1]);
  if (c.has("numClasses"))
    b.unify(scores.dim(2), plugin_count(c, "numClasses"), "the scores must have numClasses classes");
  op::SelectBoxes select{plugin_count(c, "keepTopK"), plugin_number(c, "scoreThreshold"),
                         plugin_number(c, "iouThreshold")};
  select.visits_per_class = plugin_count(c, "topK");
  // A box in pixels includes its last row and column. Without Caffe's semantics, an intersection does not.
  const bool in_pixels = plugin_number(c, "isNormalized", 1) == 0,
             as_caffe = plugin_number(c, "caffeSemantics", 1) != 0;
  select.side_padding = in_pixels && !as_caffe ? 1 : 0;
  const Detections kept(b, select, in_pixels && as_caffe ? ordered_corners(b, corners, 1) : corners, scores,
                        plugin_number(c, "backgroundLabelId", -1));
  const Value boxes = plugin_number(c, "clipBoxes", 1) != 0 ? clip(b, kept.boxes(corners), 0, 1) : kept.boxes(corners);
  const auto result = [&](Value x, double padding) { return cast(b, kept.or_else(x, padding), c[0].dtype()); };
  // The older plugin's count is [B], though its manual and many files say [B, 1], as the dynamic one's is.
  const std::optional<DeclaredInput> declared = c.scope().declared(c.node().outputs.at(0));
  const bool is_flat =
      c.node().op.ends_with("NMS_TRT") && !(declared && declared->shape && declared->shape->size() == 2);
  const Value count = is_flat ? squeeze(b, kept.count(), {1}) : kept.count();
  return {count, result(boxes, 0), result(kept.scores(scores), 0), result(kept.labels(), -1)};
}

}  // namespace

Rules tensorrt_rules() {
  const char* batched =
      "shareLocation backgroundLabelId numClasses topK keepTopK scoreThreshold iouThreshold isNormalized clipBoxes "
      "scoreBits caffeSemantics plugin_version plugin_namespace";
  return {
      {"EfficientNMS_TRT", efficient_nms_op,
       "score_threshold iou_threshold max_output_boxes background_class score_activation class_agnostic box_coding "
       "plugin_version plugin_namespace"},
      {"BatchedNMS_TRT", batched_nms_op, batched},
      {"BatchedNMSDynamic_TRT", batched_nms_op, batched},
  };
}

}  // namespace kiln::onnx
