// Slices, gathers and scatters.
#include "readers/paddle/rules.hpp"

namespace kiln::paddle {
namespace {

/// Before Paddle 3, a backward slice that ends at -1 runs through element 0, and one that ends lower never does.
Dim backward_end(const Dim& end, const Dim& size) {
  const Dim is_minus_one = max(1 - max(end + 1, -1 - end), 0);
  return max(end, -size) - is_minus_one * size;
}

/// The starts, ends and steps are the operands from `first` on.
Value sliced(Builder& b, const Call& c, Value x, std::size_t first) {
  const Ints axes = c.integers("axes"), steps = c.fixed(first + 2, "strides|steps");
  const Ints dropped = c.integers("decrease_axis|decrease_axes");
  const Shape starts = c.sizes(first, "starts"), ends = c.sizes(first + 1, "ends");
  if (starts.size() != axes.size() || ends.size() != axes.size())
    refuse("its bounds do not match its axes {}", to_string(axes));
  for (std::size_t i = 0; i < axes.size(); ++i) {
    // x[-1] is written as x[-1:0].
    const bool may_index = c.flag("is_legacy") || std::ranges::count(dropped, axes[i]) > 0;
    const bool to_last = may_index && starts[i] == -1 && ends[i] == 0 && steps.empty();
    const std::int64_t step = i < steps.size() ? steps[i] : 1;
    const Dim end = step < 0 && c.flag("is_legacy") ? backward_end(ends[i], x.dim(axes[i])) : ends[i];
    x = slice(b, x, axes[i], starts[i], to_last ? std::nullopt : std::optional(end), step);
  }
  return squeeze(b, x, dropped);
}

/// Slices the elements' own numbers to learn where the values go.
Value set_value_rule(Builder& b, const Call& c) {
  const bool takes_tensor = c.type() != "set_value";
  const Dim count = product(c[0].shape());
  const Value places = sliced(b, c, reshape(b, counting(b, count), c[0].shape()), takes_tensor ? 2 : 1);
  Value values = takes_tensor ? c.optional(1) : Value();
  if (!values) values = b.literal(Tensor::from_doubles(c[0].dtype(), c.integers("shape"), c.reals("values")));
  const Value target = unsqueeze(b, places, c.integers("none_axes"));
  if (values.rank() > target.rank()) values = squeeze(b, values, axis_range(0, values.rank() - target.rank()));
  const Value updates = b.add(op::Expand{target.shape()}, {cast(b, values, c[0].dtype())});
  return reshape(b, b.add(op::ScatterND{}, {reshape(b, c[0], {count}), unsqueeze(b, target, {-1}), updates}),
                 c[0].shape());
}

/// Indices may come as a column.
Value index_list(Builder& b, Value indices) { return indices.rank() == 2 ? squeeze(b, indices, {1}) : indices; }

Value scatter_rule(Builder& b, const Call& c) {
  const Value rows = unsqueeze(b, index_list(b, c[1]), {-1});
  if (c.flag("overwrite", true)) return b.add(op::ScatterND{}, {c[0], rows, c[2]});
  const Value cleared = b.add(op::ScatterND{}, {c[0], rows, full(b, c[0].dtype(), c[2].shape(), 0)});
  return b.add(op::ScatterND{ScatterFn::kAdd}, {cleared, rows, c[2]});
}

Value put_along_axis_rule(Builder& b, const Call& c) {
  const std::string how = c.text("reduce|Reduce", "assign");
  const ScatterFn fn = how == "add"             ? ScatterFn::kAdd
                       : how.starts_with("mul") ? ScatterFn::kMul
                       : how == "amin"          ? ScatterFn::kMin
                       : how == "amax"          ? ScatterFn::kMax
                                                : ScatterFn::kReplace;
  if (how != "assign" && (fn == ScatterFn::kReplace || !c.flag("include_self|Include_self", true)))
    unsupported(format("this form of the reduction '{}'", how));
  return b.add(op::ScatterElements{normalize_axis(c.integer("axis|Axis"), c[0].rank()), fn},
               {c[0], c[1], expand(b, c[2], c[1].shape())});
}

Value repeat_interleave_rule(Builder& b, const Call& c) {
  const std::int64_t axis = c.integer("axis|dim"), repeats = c.integer("repeats|Repeats");
  return gather(b, c[0], divide(b, counting(b, c[0].dim(axis) * repeats), static_cast<double>(repeats)), axis);
}

Value one_hot_rule(Builder& b, const Call& c) {
  const Shape depth = c.sizes(1, "num_classes|depth");
  if (depth.empty()) refuse("it lacks its number of classes");
  // The oldest form has its ids in a column.
  Value ids = c.type() == "one_hot" && c.has("depth") ? squeeze(b, c[0], {-1}) : c[0];
  if (!c.flag("allow_out_of_range")) ids = gather_forward(b, counting(b, depth[0]), as_indices(b, ids), 0);
  return cast(b, one_hot(b, ids, depth[0]), DType::kFloat32);
}

Value nonzero_rows(Builder& b, Value x) {
  return transpose(b, b.add(op::NonZero{b.fresh_symbol("count")}, {x}), {1, 0});
}

Value masked_select_rule(Builder& b, const Call& c) {
  const Value x = expand(b, c[0], c[1].shape());
  return b.add(op::GatherND{}, {x, nonzero_rows(b, expand(b, c[1], x.shape()))});
}

}  // namespace

std::vector<Rule> indexing_rules() {
  using B = Builder&;
  using C = const Call&;
  return {
      {"slice|strided_slice", [](B b, C c) { return sliced(b, c, c[0], 1); },
       "Input StartsTensor|StartsTensorList EndsTensor|EndsTensorList StridesTensor|StridesTensorList"},
      {"set_value|set_value_with_tensor", set_value_rule,
       "Input ValueTensor StartsTensorList EndsTensorList StepsTensorList"},
      {"gather|index_select", [](B b, C c) { return gather(b, c[0], index_list(b, c[1]), c.fixed(2, "axis|dim", 0)); },
       "X Index Axis"},
      {"gather_nd", [](B b, C c) { return b.add(op::GatherND{}, {c[0], c[1]}); }, "X Index"},
      {"take_along_axis|index_sample",
       [](B b, C c) {
         return b.add(op::GatherElements{normalize_axis(c.integer("axis|Axis", 1), c[0].rank())}, {c[0], c[1]});
       },
       "Input|X Index > Result|Out"},
      {"put_along_axis", put_along_axis_rule, "Input Index Value > Result"},
      {"scatter", scatter_rule, "X Ids Updates"},
      {"scatter_nd_add", [](B b, C c) { return b.add(op::ScatterND{ScatterFn::kAdd}, {c[0], c[1], c[2]}); },
       "X Index Updates"},
      {"repeat_interleave", repeat_interleave_rule},
      {"one_hot|one_hot_v2", one_hot_rule, "X depth_tensor"},
      {"nonzero|where_index", [](B b, C c) { return nonzero_rows(b, c[0]); }, "Condition"},
      {"masked_select", masked_select_rule, "X Mask > Y"},
  };
}

}  // namespace kiln::paddle
