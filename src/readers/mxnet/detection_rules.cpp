// What GluonCV's detectors end in.
#include <cmath>

#include "readers/mxnet/rules.hpp"

namespace kiln::mxnet {
namespace {

Value roi_align_rule(Builder& b, const Call& c) {
  if (c.flag("position_sensitive")) unsupported("position_sensitive");
  const Ints size = c.per_axis("pooled_size", 2, 0);
  const op::RoiAlign align{
      PoolFn::kAverage,        size[0],          size[1], std::max<std::int64_t>(c.integer("sample_ratio", -1), 0),
      c.real("spatial_scale"), c.flag("aligned")};
  const Value images = as_indices(b, slice_at(b, c[1], 1, 0));
  return to_channels_first(b, b.add(align, {to_channels_last(b, c[0]), narrow(b, c[1], 1, 1, 4), images}));
}

Value corner_boxes(Builder& b, Value centred) {
  const Values parts = split_evenly(b, centred, -1, 2);
  const Value half = mul(b, parts[1], 0.5);
  return concat(b, {sub(b, parts[0], half), add(b, parts[0], half)}, -1);
}

Value centre_boxes(Builder& b, Value corners) {
  const Values parts = split_evenly(b, corners, -1, 2);
  return concat(b, {mul(b, add(b, parts[0], parts[1]), 0.5), sub(b, parts[1], parts[0])}, -1);
}

Value box_decode_rule(Builder& b, const Call& c) {
  const Values anchor = split_evenly(b, c.text("format", "center") == "corner" ? centre_boxes(b, c[1]) : c[1], -1, 2);
  const std::vector<double> spread = {c.real("std0", 1), c.real("std1", 1), c.real("std2", 1), c.real("std3", 1)};
  const Values change =
      split_evenly(b, mul(b, c[0], b.literal(Tensor::from_doubles(c[0].dtype(), {4}, spread))), -1, 2);
  const Value growth = c.real("clip", -1) > 0 ? minimum(b, change[1], c.real("clip")) : change[1];
  return corner_boxes(
      b,
      concat(b, {add(b, mul(b, change[0], anchor[1]), anchor[0]), mul(b, unary(b, UnaryFn::kExp, growth), anchor[1])},
             -1));
}

/// [lists, classes, rows], where a row has a score in its own class alone. Rows that score too little add no class.
Value scores_by_class(Builder& b, Value scores, Value classes, double least_score) {
  const Value ids = keep_where(b, less_than(b, least_score, scores), cast(b, classes, DType::kInt64), 0);
  const Value with_zero = concat(b, {reshape(b, ids, {product(ids.shape())}), full(b, DType::kInt64, {1}, 0)}, 0);
  const Value lowest = reduce(b, ReduceFn::kMin, with_zero, {0}, true);
  const Dim count = b.dims(add(b, sub(b, reduce(b, ReduceFn::kMax, with_zero, {0}, true), lowest), 1.0), 1)[0];
  const Value is_own = equal_to(b, unsqueeze(b, sub(b, ids, lowest), {1}), counting(b, count, 1, 3));
  return keep_where(b, is_own, unsqueeze(b, scores, {1}), -INFINITY);
}

/// The surviving rows of each list, best first, and then rows of -1.
Value box_nms_rule(Builder& b, const Call& c) {
  expect_rank(c[0], 2, 8);
  const Value all = replace_axes(b, c[0], 0, c[0].rank() - 2, {product(sizes_between(c[0], 0, c[0].rank() - 2))});
  const std::int64_t class_column = c.integer("id_index", -1), first_coordinate = c.integer("coord_start", 2);
  const Dim& lists = all.dim(0);
  const Dim count = c.integer("topk", -1) > 0 ? min(all.dim(1), c.integer("topk")) : all.dim(1);

  Value scores = slice_at(b, all, 2, c.integer("score_index", 1));
  if (class_column >= 0) {
    const Value is_background = equal_to(b, slice_at(b, all, 2, class_column), c.real("background_id", -1));
    scores = keep_where(b, logical_not(b, is_background), scores, -INFINITY);
  }
  const Values best = b.add_multi(op::TopK{1, count}, {scores});
  Value rows = b.add(op::GatherND{1}, {all, unsqueeze(b, best[1], {2})});

  const bool centred_in = c.text("in_format") == "center", centred_out = c.text("out_format") == "center";
  const Value given = narrow(b, rows, 2, first_coordinate, 4), corners = centred_in ? corner_boxes(b, given) : given;
  const bool by_class = class_column >= 0 && !c.flag("force_suppress");
  const double least_score = c.real("valid_thresh", 0);
  const Value class_scores = by_class ? scores_by_class(b, best[0], slice_at(b, rows, 2, class_column), least_score)
                                      : unsqueeze(b, best[0], {1});
  // A box whose corners are swapped overlaps nothing.
  const Value low = narrow(b, corners, 2, 0, 2), high = maximum(b, narrow(b, corners, 2, 2, 2), low);
  const Value kept =
      b.add(op::NonMaxSuppression{b.fresh_symbol("kept")},
            {concat(b, {low, high}, 2), class_scores, dim_scalar(b, count),
             scalar(b, DType::kFloat32, c.real("overlap_thresh", 0.5)), scalar(b, DType::kFloat32, least_score)});
  if (centred_in != centred_out) {
    // MXNet takes a negative first coordinate for an empty row, and leaves it alone.
    const Value converted =
        where(b, less_than(b, narrow(b, given, 2, 0, 1), 0.0), given, centred_out ? centre_boxes(b, corners) : corners);
    rows =
        concat(b, {slice(b, rows, 2, {}, first_coordinate), converted, slice(b, rows, 2, first_coordinate + 4, {})}, 2);
  }

  // The rows are sorted, so each survivor's place is the number of survivors above it.
  const Value source = slice(b, kept, 1, {}, {}, 2);
  const Value marks = b.add(
      op::ScatterND{}, {full(b, DType::kInt64, {lists, count}, 0), source, full(b, DType::kInt64, {kept.dim(0)}, 1)});
  const Value places = b.add(op::GatherND{}, {b.add(op::Cumulate{ReduceFn::kSum, 1, true}, {marks}), source});
  const Value target = stack(b, {slice_at(b, kept, 1, 0), places}, 1);
  return reshape(
      b, b.add(op::ScatterND{}, {full(b, all.dtype(), all.shape(), -1), target, b.add(op::GatherND{}, {rows, source})}),
      c[0].shape());
}

}  // namespace

std::vector<Rule> detection_rules() {
  return {
      {"_contrib_ROIAlign", roi_align_rule},
      {"_contrib_box_decode", box_decode_rule},
      {"_contrib_box_nms|_contrib_box_non_maximum_suppression", box_nms_rule},
  };
}

}  // namespace kiln::mxnet
