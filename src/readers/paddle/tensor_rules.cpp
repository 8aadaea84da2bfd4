// Ops that make and rearrange tensors.
#include <algorithm>

#include "readers/paddle/rules.hpp"
#include "readers/subgraphs.hpp"

namespace kiln::paddle {
namespace {

/// A single number fills the shape.
Value literal_from(Builder& b, const Call& c, std::string_view names, DType dtype, const Ints& shape) {
  const std::size_t count = c.reals(names).size();
  if (count != 1 && static_cast<std::int64_t>(count) != element_count(shape))
    refuse("its {} values do not fill the shape {}", count, to_string(shape));
  return b.literal(is_integer(dtype) ? Tensor::from_ints(dtype, shape, c.integers(names))
                                     : Tensor::from_doubles(dtype, shape, c.reals(names)));
}

Value full_rule(Builder& b, const Call& c) {
  const DType dtype = dtype_attribute(c, DType::kFloat32);
  const Shape shape = c.sizes(1, "shape");
  // Most are the settings of other ops, which look for literals.
  if (!c.optional(0) && product(shape) == 1) return literal_from(b, c, "value", dtype, static_sizes(shape));
  return b.add(op::Expand{shape}, {c.optional(0) ? c.scalar(0, "", dtype, 0) : literal_from(b, c, "value", dtype, {})});
}

Value full_like_rule(Builder& b, const Call& c) {
  return b.add(op::Expand{c[0].shape()}, {c.scalar(1, "value", dtype_attribute(c, c[0].dtype()), 0)});
}

Value full_with_batch_rule(Builder& b, const Call& c) {
  Shape shape = to_shape(c.integers("shape"));
  shape[normalize_axis(c.integer("output_dim_idx", 0), static_cast<int>(shape.size()))] =
      c[0].dim(c.integer("input_dim_idx", 0));
  return full(b, dtype_attribute(c, DType::kFloat32), shape, c.real("value", 0));
}

/// Legacy programs have a list for each type.
Value assign_value_rule(Builder& b, const Call& c) {
  const char* filled = "values";
  for (const char* name : {"fp32_values", "fp64_values", "int32_values", "int64_values", "bool_values"})
    filled = c.reals(name).empty() ? filled : name;
  return literal_from(b, c, filled, dtype_attribute(c, DType::kFloat32), c.integers("shape"));
}

Value arange_rule(Builder& b, const Call& c) {
  const DType dtype = dtype_attribute(c, c[0].dtype());
  const Value start = c.scalar(0, "", dtype, 0), end = c.scalar(1, "", dtype, 0);
  return arange(b, start, end, c.scalar(2, "", dtype, 0), dtype);
}

Value linspace_rule(Builder& b, const Call& c) {
  const Dim count = b.dims(reshape(b, c[2], {}), 0)[0];
  const Value start = c.scalar(0, "", DType::kFloat64, 0), span = sub(b, c.scalar(1, "", DType::kFloat64, 0), start);
  const Value step = divide(b, span, dim_scalar(b, max(count - 1, 1), DType::kFloat64));
  return cast(b, add(b, mul(b, cast(b, counting(b, count), DType::kFloat64), step), start),
              dtype_attribute(c, DType::kFloat32));
}

Value eye_rule(Builder& b, const Call& c) {
  const Shape rows = c.sizes(0, "num_rows"), columns = c.sizes(1, "num_columns");
  if (rows.empty()) refuse("it lacks its number of rows");
  return cast(b, one_hot(b, counting(b, rows[0]), columns.empty() || columns[0] == -1 ? rows[0] : columns[0]),
              dtype_attribute(c, DType::kFloat32));
}

Value triangle_rule(Builder& b, const Call& c) {
  const Value edge = affine(b, counting(b, c[0].dim(-2), 0, 2), 1, c.real("diagonal", 0)),
              column = counting(b, c[0].dim(-1));
  const bool lower = c.flag("lower", c.type() == "tril");
  return keep_where(b, binary(b, BinaryFn::kLessEqual, lower ? column : edge, lower ? edge : column), c[0], 0);
}

Value reshape_rule(Builder& b, const Call& c) {
  Shape shape = c.sizes(1, "shape|dims");
  for (int i = 0; i < std::min<int>(std::ssize(shape), c[0].rank()); ++i)
    shape[i] = shape[i] == 0 ? c[0].dim(i) : shape[i];
  return reshape_inferred(b, c[0], shape);
}

Value flatten_rule(Builder& b, const Call& c) {
  if (!c.has("start_axis")) return flatten(b, c[0], static_cast<int>(c.integer("axis", 1)));
  if (c[0].rank() == 0) return reshape(b, c[0], {1});
  const int first = normalize_axis(c.integer("start_axis"), c[0].rank()),
            last = normalize_axis(c.integer("stop_axis"), c[0].rank()) + 1;
  return replace_axes(b, c[0], first, last, {product(sizes_between(c[0], first, last))});
}

/// An axis that is not 1 stays. A dynamic one is taken to be 1 if it is named, and otherwise not to be.
Value squeeze_rule(Builder& b, const Call& c) {
  const Ints named = c.fixed(1, "axis|axes");
  Ints axes;
  for (const std::int64_t axis : axes_or_all(c[0], named)) {
    const Dim& size = c[0].dim(axis);
    if (size == 1 || (!size.is_constant() && !named.empty())) axes.push_back(axis);
    if (size.is_constant()) continue;
    b.require(is_one(b, size), Relation::kEqual, named.empty() ? 0 : 1,
              "at this size a squeeze gives another rank than the engine has; fix the size in `inputs`");
  }
  return squeeze(b, c[0], axes);
}

Value unsqueeze_rule(Builder& b, const Call& c) {
  Value x = c[0];
  for (const std::int64_t axis : c.fixed(1, "axis|axes")) x = unsqueeze(b, x, {axis});
  return x;
}

Values split_rule(Builder& b, const Call& c) {
  const std::int64_t axis = c.fixed(c.type() == "split" ? 2 : 1, "axis", 0);
  if (c.integer("num", 0) > 0) return split_evenly(b, c[0], axis, c.integer("num"));
  Shape sections = c.sizes(1, "sections");
  Dim rest = c[0].dim(axis) - 1;
  for (const Dim& section : sections) rest = rest - section;
  std::replace(sections.begin(), sections.end(), Dim(-1), rest);
  return split(b, c[0], axis, sections);
}

Values unstack_rule(Builder& b, const Call& c) {
  Values parts = split(b, c[0], c.integer("axis", 0), Shape(c.result_count(), 1));
  for (Value& part : parts) part = squeeze(b, part, {c.integer("axis", 0)});
  return parts;
}

Value expand_rule(Builder& b, const Call& c) {
  Shape shape = c.type().starts_with("expand_as") && c.optional(1) ? c[1].shape() : c.sizes(1, "shape|target_shape");
  std::replace(shape.begin(), shape.end(), Dim(-1), Dim(1));
  return expand(b, c[0], shape);
}

Value tile_rule(Builder& b, const Call& c) {
  Shape repeats = c.sizes(1, "repeat_times|expand_times");
  while (std::ssize(repeats) < c[0].rank()) repeats.insert(repeats.begin(), 1);
  return tile(b, unsqueeze(b, c[0], axis_range(0, std::ssize(repeats) - c[0].rank())), repeats);
}

Value roll_rule(Builder& b, const Call& c) {
  const Shape shifts = c.sizes(1, "shifts");
  const bool flat = c.integers("axis").empty();
  const Ints axes = flat ? Ints{0} : c.integers("axis");
  if (axes.size() != shifts.size())
    refuse("the shifts {} do not match the axes {}", to_string(shifts), to_string(axes));
  Value x = flat ? reshape_inferred(b, c[0], {-1}) : c[0];
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Dim moved = mod(shifts[i], x.dim(axes[i]));
    const Values parts = split(b, x, axes[i], {x.dim(axes[i]) - moved, moved});
    x = concat(b, {parts[1], parts[0]}, axes[i]);
  }
  return reshape(b, x, c[0].shape());
}

Values meshgrid_rule(Builder& b, const Call& c) {
  Values grids = c.all();
  Shape shape;
  for (const Value line : grids) shape.push_back(product(line.shape()));
  for (int i = 0; i < std::ssize(grids); ++i)
    grids[i] = expand(b, along_axis(b, grids[i], i, static_cast<int>(shape.size())), shape);
  return grids;
}

}  // namespace

std::vector<Rule> tensor_rules() {
  using B = Builder&;
  using C = const Call&;
  return {
      {"assign|assign_out|share_data|memcpy|memcpy_d2h|memcpy_h2d", identity_rule},
      {"full|full_with_tensor|fill_constant", full_rule, "ValueTensor ShapeTensor|ShapeTensorList"},
      {"full_int_array",
       [](B b, C c) { return dims_tensor(b, to_shape(c.integers("value")), dtype_attribute(c, DType::kInt64)); }},
      {"full_like|fill_any_like|fill_zeros_like", full_like_rule},
      {"full_batch_size_like|fill_constant_batch_size_like", full_with_batch_rule, "Input"},
      {"assign_value", assign_value_rule},
      {"arange|range", arange_rule, "Start End Step"},
      {"linspace", linspace_rule, "Start Stop Num"},
      {"eye", eye_rule, "num_rows num_columns"},
      {"tril|triu|tril_triu", triangle_rule},
      {"shape|shape64",
       [](B b, C c) { return dims_tensor(b, c[0].shape(), c.type() == "shape" ? DType::kInt32 : DType::kInt64); },
       "Input"},
      {"numel|size", [](B b, C c) { return dim_scalar(b, product(c[0].shape())); }, "Input"},
      {"reshape|reshape2|view_shape", reshape_rule, "X ShapeTensor|Shape"},
      {"flatten|flatten2|flatten_contiguous_range", flatten_rule},
      {"squeeze|squeeze2", squeeze_rule, "X axes"},
      {"unsqueeze|unsqueeze2", unsqueeze_rule, "X AxesTensor|AxesTensorList"},
      {"transpose|transpose2", [](B b, C c) { return transpose(b, c[0], c.integers("perm|axis")); }},
      {"concat", [](B b, C c) { return concat(b, c.list(0), c.fixed(1, "axis", 0)); }, "X AxisTensor"},
      {"stack", [](B b, C c) { return stack(b, c.list(0), c.integer("axis", 0)); }, "X > Y"},
      {"split|split_with_num", split_rule, "X SectionsTensorList AxisTensor"},
      {"unstack|unbind", unstack_rule, "X > Y|Out"},
      {"expand|expand_v2|expand_as|expand_as_v2", expand_rule, "X Shape|expand_shapes_tensor|Y|target_tensor"},
      {"tile", tile_rule, "X RepeatTimes|repeat_times_tensor|ExpandTimes|expand_times_tensor"},
      {"flip|reverse", [](B b, C c) { return flip(b, c[0], c.fixed(1, "axis")); }},
      {"roll", roll_rule, "X ShiftsTensor"},
      {"meshgrid", meshgrid_rule},
  };
}

}  // namespace kiln::paddle
