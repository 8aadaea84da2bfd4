// Ops that read or write by index or by mask.
#include "ir/limits.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

template <class Scatter>
Value scatter(Builder& b, const Call& c, Scatter op) {
  constexpr int kMean = 5;
  const int reduction = c.choice("reduction", {"none", "add", "mul", "min", "max", "mean"});
  op.fn = reduction == kMean ? ScatterFn::kAdd : static_cast<ScatterFn>(reduction);
  if (reduction != kMean) return b.add(op, {c[0], c[1], c[2]});
  const DType wide = is_float(c[0].dtype()) ? compute_type(c[0].dtype()) : DType::kInt64;
  Value sums = b.add(op, {cast(b, c[0], wide), c[1], cast(b, c[2], wide)});
  const Value counts = b.add(op, {full(b, wide, c[0].shape(), 1), c[1], full(b, wide, c[2].shape(), 1)});
  if (!is_float(wide)) sums = sub(b, sums, binary(b, BinaryFn::kMod, sums, counts));  // Rounds down.
  return cast(b, divide(b, sums, counts), c[0].dtype());
}

Value scatter_elements_op(Builder& b, const Call& c) {
  return scatter(b, c, op::ScatterElements{c.axis(c[0].rank(), 0)});
}

Value gather_nd_op(Builder& b, const Call& c) {
  const std::int64_t batch_dims = c.integer("batch_dims", 0);
  if (batch_dims < 0 || batch_dims >= c[0].rank()) refuse("batch_dims {} is out of range", batch_dims);
  return b.add(op::GatherND{static_cast<int>(batch_dims)}, {c[0], c[1]});
}

Value flat_view(Builder& b, Value x) { return reshape(b, x, {product(x.shape())}); }

Value non_zero(Builder& b, Value x) {
  // What follows from a constant mask keeps static shapes.
  if (const std::optional<Tensor> known = b.known_value(x)) {
    std::int64_t count = 0;
    for (const double value : known->to_doubles()) count += value != 0 ? 1 : 0;
    return b.add(op::NonZero{count}, {x});
  }
  return b.add(op::NonZero{b.fresh_symbol("nonzero", 0, product(x.shape()).max())}, {x});
}

Value true_positions(Builder& b, Value mask) { return flat_view(b, non_zero(b, flat_view(b, mask))); }

Value compress_op(Builder& b, const Call& c) {
  return gather(b, c.has("axis") ? c[0] : flat_view(b, c[0]), true_positions(b, c[1]), c.integer("axis", 0));
}

Value one_hot_op(Builder& b, const Call& c) {
  const int rank = c[0].rank() + 1, axis = c.axis(rank, -1);
  const Dim depth = c.dim(1, 0);
  Value index = unsqueeze(b, cast(b, c[0], DType::kInt64), {axis});
  if (c.opset() >= 11) index = where(b, less_than(b, index, 0.0), add(b, index, dim_scalar(b, depth)), index);
  const Value values = reshape(b, c[2], {2});
  return where(b, equal_to(b, index, counting(b, depth, axis, rank)), slice_at(b, values, 0, 1),
               slice_at(b, values, 0, 0));
}

/// column - row for each cell of the last two axes.
Value diagonal_offsets(Builder& b, Value x) {
  expect_rank(x, 2, kMaxRank, "the input");
  return sub(b, counting(b, x.dim(-1), 1, 2), counting(b, x.dim(-2), 0, 2));
}

Value trilu_op(Builder& b, const Call& c) {
  const Value offsets = diagonal_offsets(b, c[0]), k = c.optional(1) ? c.scalar(1) : dim_scalar(b, 0);
  const bool upper = c.flag("upper", true);
  return keep_where(b, binary(b, BinaryFn::kLessEqual, upper ? k : offsets, upper ? offsets : k), c[0], 0);
}

Value eye_like_op(Builder& b, const Call& c) {
  const Value on_diagonal = equal_to(b, diagonal_offsets(b, c[0]), dim_scalar(b, c.integer("k", 0)));
  return cast(b, on_diagonal, c.dtype("dtype", c[0].dtype()));
}

Value reverse_sequence_op(Builder& b, const Call& c) {
  const Value x = c[0];
  const int time_axis = normalize_axis(c.integer("time_axis", 0), x.rank());
  const Value time = counting(b, x.dim(time_axis), time_axis, x.rank());
  const Value length = along_axis(b, c[1], c.integer("batch_axis", 1), x.rank());
  const Value source = where(b, less_than(b, time, length), sub(b, sub(b, length, 1.0), time), time);
  return b.add(op::GatherElements{time_axis}, {x, expand(b, source, x.shape())});
}

Value tensor_scatter_op(Builder& b, const Call& c) {
  const Value cache = c[0], update = c[1];
  const int axis = c.axis(cache.rank(), -2);
  Value at = counting(b, update.dim(axis), axis, cache.rank());
  if (c.optional(2)) at = add(b, at, along_axis(b, c[2], 0, cache.rank()));
  if (c.choice("mode", {"linear", "circular"}) == 1) at = binary(b, BinaryFn::kMod, at, dim_scalar(b, cache.dim(axis)));
  return b.add(op::ScatterElements{axis}, {cache, expand(b, at, update.shape()), update});
}

/// The indices that sort a vector; equal values keep their order.
Value sort_order(Builder& b, Value vector) { return b.add_multi(op::TopK{0, vector.dim(0), false}, {vector})[1]; }

Items unique_op(Builder& b, const Call& c) {
  const Value x = c.has("axis") ? c[0] : flat_view(b, c[0]);
  const int axis = c.axis(x.rank(), 0);
  const Dim& count = x.dim(axis);
  const Value rows = flatten(b, move_axis(b, x, axis, 0), 1);
  constexpr std::int64_t kWidestRow = 1024;
  if (rows.dim(1).value() > kWidestRow)
    refuse_form(format("slices of more than {} elements are not supported", kWidestRow));
  // Stable sorts from the last column to the first give lexicographic order.
  Value order = counting(b, count);
  for (std::int64_t column = rows.dim(1).value() - 1; column >= 0; --column) {
    order = gather(b, order, sort_order(b, gather(b, slice_at(b, rows, 1, column), order, 0)), 0);
  }
  const Value sorted = gather(b, rows, order, 0), place = counting(b, count);
  const Value previous = gather(b, sorted, sub(b, place, 1.0), 0);
  const Value repeats = reduce(b, ReduceFn::kMin, equal_to(b, sorted, previous), {1}, false);
  const Value is_new = binary(b, BinaryFn::kOr, unary(b, UnaryFn::kNot, repeats), equal_to(b, place, 0.0));
  const Value starts = true_positions(b, is_new);
  const Value ends = narrow(b, concat(b, {starts, dims_tensor(b, {count})}, 0), 0, 1, starts.dim(0));
  const Value group = sub(b, b.add(op::Cumulate{}, {cast(b, is_new, DType::kInt64)}), 1.0);
  Value first = gather(b, order, starts, 0), counts = sub(b, ends, starts);
  Value inverse = b.add(op::ScatterElements{}, {place, order, group});
  if (!c.flag("sorted", true)) {
    const Value by_appearance = sort_order(b, first);
    first = gather(b, first, by_appearance, 0);
    counts = gather(b, counts, by_appearance, 0);
    inverse = gather(b, sort_order(b, by_appearance), inverse, 0);
  }
  return {gather(b, x, first, axis), first, inverse, counts};
}

}  // namespace

Rules indexing_rules() {
  return {
      {"Gather", [](Builder& b, const Call& c) { return gather(b, c[0], c[1], c.integer("axis", 0)); }, "axis"},
      {"GatherElements",
       [](Builder& b, const Call& c) { return b.add(op::GatherElements{c.axis(c[0].rank(), 0)}, {c[0], c[1]}); },
       "axis"},
      {"GatherND", gather_nd_op, "batch_dims"},
      {"Scatter", scatter_elements_op, "axis"},
      {"ScatterElements", scatter_elements_op, "axis reduction"},
      {"ScatterND", [](Builder& b, const Call& c) { return scatter(b, c, op::ScatterND{}); }, "reduction"},
      {"TensorScatter", tensor_scatter_op, "axis mode"},
      {"NonZero", [](Builder& b, const Call& c) { return non_zero(b, c[0]); }},
      {"Compress", compress_op, "axis"},
      {"OneHot", one_hot_op, "axis"},
      {"Trilu", trilu_op, "upper"},
      {"EyeLike", eye_like_op, "dtype k"},
      {"ReverseSequence", reverse_sequence_op, "batch_axis time_axis"},
      {"Unique", unique_op, "axis sorted"},
  };
}

}  // namespace kiln::onnx
