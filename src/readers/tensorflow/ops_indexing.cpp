// Ops that pick or place elements by indices in the data.
#include "readers/formulas.hpp"
#include "readers/tensorflow/call.hpp"

namespace kiln::tensorflow {
namespace {

/// TensorFlow counts no index from the end.
Value forward_indices(Call& c, std::size_t input) { return forward_only(c.b, as_indices(c.b, c.in(input))); }

Value convert_gather(Call& c) {
  const Value data = c.in(0), indices = as_indices(c.b, c.in(1));
  std::int64_t batch = c.def.integer("batch_dims");
  if (batch < 0) batch += indices.rank();
  int axis = c.inputs.size() > 2 ? normalize_axis(c.integer(2), data.rank()) : 0;
  if (batch == 0) return gather_forward(c.b, data, indices, axis);
  if (batch < 0 || batch > indices.rank() || batch >= data.rank()) refuse("'batch_dims' is out of range");
  const auto shared = static_cast<int>(batch);
  if (axis == 0) axis = shared;
  if (axis < shared) refuse("the axis comes before 'batch_dims'");

  // As GatherND, whose indexed axis follows the batch axes at once; the skipped axes then move back.
  const Value picked = c.b.add(op::GatherND{shared}, {move_axis(c.b, data, axis, shared),
                                                      unsqueeze(c.b, forward_only(c.b, indices), {indices.rank()})});
  const int skipped_end = indices.rank() + axis - shared;
  Ints perm = axis_range(0, shared);
  for (const Ints& range : {axis_range(indices.rank(), skipped_end), axis_range(shared, indices.rank()),
                            axis_range(skipped_end, picked.rank())}) {
    perm.insert(perm.end(), range.begin(), range.end());
  }
  return transpose(c.b, picked, perm);
}

Value convert_gather_nd(Call& c) { return c.b.add(op::GatherND{}, {c.in(0), forward_indices(c, 1)}); }

constexpr OpRule scatter_rule(std::string_view op, ScatterFn fn) {
  const auto convert = [](Call& c) {
    return c.b.add(op::ScatterND{static_cast<ScatterFn>(c.variant)}, {c.in(0), forward_indices(c, 1), c.in(2)});
  };
  return {op, convert, static_cast<int>(fn)};
}

Value convert_scatter_sub(Call& c) {
  return c.b.add(op::ScatterND{ScatterFn::kAdd}, {c.in(0), forward_indices(c, 1), unary(c.b, UnaryFn::kNeg, c.in(2))});
}

Value convert_scatter_nd(Call& c) {
  return c.b.add(op::ScatterND{ScatterFn::kAdd},
                 {full(c.b, c.in(1).dtype(), c.dims(2, 0), 0), forward_indices(c, 0), c.in(1)});
}

Value convert_segment_sum(Call& c) {
  const Value data = c.in(0), segments = cast(c.b, c.in(1), DType::kInt64);
  const Dim count = c.exact_dims(2, 1, 0)[0];
  if (segments.rank() > data.rank()) refuse("the segments have more axes than the data");
  // Negative segments are dropped: they go to a spare first row.
  const Value zeros =
      full(c.b, data.dtype(), joined({count + 1}, sizes_between(data, segments.rank(), data.rank())), 0);
  const Value rows = unsqueeze(c.b, add(c.b, maximum(c.b, segments, -1.0), 1.0), {segments.rank()});
  return narrow(c.b, c.b.add(op::ScatterND{ScatterFn::kAdd}, {zeros, rows, data}), 0, 1, count);
}

Value convert_one_hot(Call& c) {
  const int rank = c.in(0).rank() + 1, axis = normalize_axis(c.def.integer("axis", -1), rank);
  const Value classes = counting(c.b, c.exact_dims(1, 1, 0)[0], axis, rank);
  const Value labels = unsqueeze(c.b, cast(c.b, c.in(0), DType::kInt64), {axis});
  return where(c.b, equal_to(c.b, labels, classes), c.in(2), c.in(3));
}

Value convert_reverse_sequence(Call& c) {
  const Value x = c.in(0);
  const int time = normalize_axis(c.def.integer("seq_dim"), x.rank());
  const Value steps = counting(c.b, x.dim(time), time, x.rank());
  const Value given = along_axis(c.b, cast(c.b, c.in(1), DType::kInt64), c.def.integer("batch_dim"), x.rank());
  // A negative length is an error, as one that is too long is.
  const Value lengths = where(c.b, less_than(c.b, given, 0.0), dim_scalar(c.b, x.dim(time) + 1), given);
  const Value from = where(c.b, less_than(c.b, steps, lengths), sub(c.b, sub(c.b, lengths, 1.0), steps), steps);
  return c.b.add(op::GatherElements{time}, {x, expand(c.b, from, x.shape())});
}

Value convert_invert_permutation(Call& c) {
  const Value x = c.in(0);
  return c.b.add(op::ScatterElements{}, {x, x, cast(c.b, c.b.add(op::Iota{x.dim(0)}), x.dtype())});
}

Value convert_where(Call& c) {
  return transpose(c.b, c.b.add(op::NonZero{c.b.fresh_symbol("found")}, {c.in(0)}), {1, 0});
}

Value convert_top_k(Call& c) {
  const Dim k = c.inputs.size() > 1 ? c.exact_dims(1, 1, 0)[0] : Dim(c.def.integer("k"));
  const auto found = c.b.add_multi(op::TopK{normalize_axis(-1, c.in(0).rank()), k}, {c.in(0)});
  return c.several({found[0], cast(c.b, found[1], c.def.dtype("index_type", DType::kInt32))});
}

/// `variant` is 1 for the largest.
Value convert_arg_reduce(Call& c) {
  const int axis = normalize_axis(c.integer(1), c.in(0).rank());
  const Value found = c.b.add(op::ArgReduce{axis, c.variant == 1}, {c.in(0)});
  return cast(c.b, squeeze(c.b, found, {axis}), c.def.dtype("output_type", DType::kInt64));
}

constexpr OpRule kIndexingRules[] = {
    {"ArgMax", convert_arg_reduce, 1},
    {"ArgMin", convert_arg_reduce, 0},
    {"Gather", convert_gather},
    {"GatherNd", convert_gather_nd},
    {"GatherV2", convert_gather},
    {"InvertPermutation", convert_invert_permutation},
    {"OneHot", convert_one_hot},
    {"ResourceGather", convert_gather},
    {"ResourceGatherNd", convert_gather_nd},
    {"ReverseSequence", convert_reverse_sequence},
    {"ScatterNd", convert_scatter_nd},
    scatter_rule("TensorScatterAdd", ScatterFn::kAdd),
    scatter_rule("TensorScatterMax", ScatterFn::kMax),
    scatter_rule("TensorScatterMin", ScatterFn::kMin),
    {"TensorScatterSub", convert_scatter_sub},
    scatter_rule("TensorScatterUpdate", ScatterFn::kReplace),
    {"TopK", convert_top_k, 0, "values, indices"},
    {"TopKV2", convert_top_k, 0, "values, indices"},
    {"UnsortedSegmentSum", convert_segment_sum},
    {"Where", convert_where},
};

}  // namespace

std::span<const OpRule> indexing_rules() { return kIndexingRules; }

}  // namespace kiln::tensorflow
