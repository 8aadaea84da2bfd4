// Ops that make tensors, or move elements by a rule that does not depend on the data.
#include <algorithm>

#include "readers/subgraphs.hpp"
#include "readers/tensorflow/call.hpp"

namespace kiln::tensorflow {
namespace {

Value shape_of(Call& c, Value x) { return dims_tensor(c.b, x.shape(), c.def.dtype("out_type", DType::kInt32)); }

Value convert_shape_n(Call& c) {
  for (const Value x : c.inputs) c.results.push_back(shape_of(c, x));
  return {};
}

Value convert_squeeze(Call& c) {
  const Value x = c.in(0);
  Ints axes = c.def.integers("squeeze_dims");
  if (!axes.empty()) return squeeze(c.b, x, axes);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.dim(axis) == Dim(1)) axes.push_back(axis);
    // Were an open size 1, the result would have another rank.
    if (!x.dim(axis).is_constant()) {
      c.b.require(is_one(c.b, x.dim(axis)), Relation::kEqual, 0,
                  "a Squeeze without axes would drop a dimension of size 1; fix that size in `inputs`");
    }
  }
  return axes.empty() ? x : squeeze(c.b, x, axes);
}

Value convert_reshape(Call& c) {
  Shape shape = c.dims(1, -1);
  const auto may_be_open = [](const Dim& size) { return !size.is_constant() && size.min() < 0; };
  if (!c.in(1).as<op::Dims>() && std::ranges::any_of(shape, may_be_open)) {
    const Value target = reshape(c.b, cast(c.b, c.in(1), DType::kInt64), {std::ssize(shape)});
    const Shape found = inferred_at_run_time(c.b, c.in(0), target);
    for (std::size_t i = 0; i < shape.size(); ++i) {
      if (may_be_open(shape[i])) shape[i] = found[i];
    }
  }
  return reshape_inferred(c.b, c.in(0), shape);
}

/// `variant` is 1 where the axis comes last.
Value convert_concat(Call& c) {
  const std::size_t position = c.variant == 1 ? c.inputs.size() - 1 : 0;
  const std::int64_t axis = c.integer(position);
  std::vector<Value> parts = c.inputs;
  parts.erase(parts.begin() + static_cast<std::ptrdiff_t>(position));
  return concat(c.b, parts, axis);
}

Value convert_unpack(Call& c) {
  const std::int64_t axis = c.def.integer("axis"), count = c.def.integer("num");
  if (count > kMaxResults) refuse("it has more than {} results", kMaxResults);
  c.b.unify(c.in(0).dim(axis), count, "Unpack needs as many elements as it has results");
  for (std::int64_t i = 0; i < count; ++i) c.results.push_back(squeeze(c.b, narrow(c.b, c.in(0), axis, i, 1), {axis}));
  return {};
}

Value convert_split(Call& c) {
  const std::int64_t axis = c.integer(0), count = c.def.integer("num_split");
  if (count < 1 || count > kMaxResults) refuse("'num_split' is {}", count);
  return c.several(split(c.b, c.in(1), axis, Shape(count, floor_div(c.in(1).dim(axis), count))));
}

Value convert_split_v(Call& c) {
  const std::int64_t axis = c.integer(2);
  Shape sizes = c.dims(1, 0);
  Dim rest = c.in(0).dim(axis) - 1;
  for (const Dim& size : sizes) rest = rest - size;
  std::replace(sizes.begin(), sizes.end(), Dim(-1), rest);
  return c.several(split(c.b, c.in(0), axis, sizes));
}

Value convert_slice(Call& c) {
  Value x = c.in(0);
  const Shape starts = c.exact_dims(1, x.rank(), 0), sizes = c.exact_dims(2, x.rank(), -1);
  for (int axis = 0; axis < x.rank(); ++axis) {
    // A size of -1 takes all that is left.
    const Dim to_end = -min(sizes[axis], 0);
    x = narrow(c.b, x, axis, starts[axis], sizes[axis] + to_end * (x.dim(axis) - starts[axis] + 1));
  }
  return x;
}

Value convert_strided_slice(Call& c) {
  const Ints steps = c.ints(3);
  if (steps.size() > 32) refuse("it slices more than 32 axes");
  const auto count = static_cast<int>(steps.size());
  const auto is_set = [&](const char* mask, int i) { return ((c.def.integer(mask) >> i) & 1) != 0; };
  const auto is_new = [&](int i) { return is_set("new_axis_mask", i) && !is_set("ellipsis_mask", i); };
  // Bounds are read only if they are used: x[i] with an i from the data is a Gather, and needs no size at run time.
  std::optional<Shape> bounds[2];
  const auto bound = [&](int input, int i) -> std::optional<Dim> {
    if (is_set(input == 1 ? "begin_mask" : "end_mask", i)) return {};
    if (!bounds[input - 1]) bounds[input - 1] = c.exact_dims(input, steps.size());
    return (*bounds[input - 1])[i];
  };
  Value x = c.in(0);
  for (int i = 0, axis = 0; i < count; ++i) {
    if (is_set("ellipsis_mask", i)) {
      int later = 0;
      for (int j = i + 1; j < count; ++j) later += is_new(j) ? 0 : 1;
      axis = x.rank() - later;
    } else if (is_new(i)) {
      x = unsqueeze(c.b, x, {axis++});
    } else if (!is_set("shrink_axis_mask", i)) {
      if (steps[i] == 0) refuse("a stride is zero");
      x = slice(c.b, x, axis++, bound(1, i), bound(2, i), steps[i]);
    } else if (const auto starts = c.b.known_dims(c.in(1));
               starts && std::ssize(*starts) == count && ((*starts)[i].min() >= 0 || (*starts)[i].max() < 0)) {
      const Dim& index = (*starts)[i];
      x = squeeze(c.b, narrow(c.b, x, axis, index.max() < 0 ? index + x.dim(axis) : index, 1), {axis});
    } else {
      x = gather(c.b, x, reshape(c.b, narrow(c.b, c.in(1), 0, i, 1), {}), axis);
    }
  }
  return x;
}

Value convert_pad(Call& c) {
  const Value x = c.in(0);
  const Shape amounts = c.exact_dims(1, 2 * static_cast<std::size_t>(x.rank()), 0);
  op::Pad pad;
  if (c.def.has("mode")) pad.mode = c.def.text("mode") == "REFLECT" ? PadMode::kReflect : PadMode::kSymmetric;
  for (std::size_t i = 0; i < amounts.size(); ++i) (i % 2 == 0 ? pad.begin : pad.end).push_back(amounts[i]);
  return c.b.add(pad, {x, c.inputs.size() > 2 ? c.in(2) : scalar(c.b, x.dtype(), 0)});
}

Value convert_reverse(Call& c) {
  Value x = c.in(0);
  for (const std::int64_t axis : c.ints(1)) x = slice(c.b, x, axis, {}, {}, -1);
  return x;
}

Value convert_roll(Call& c) {
  Value x = c.in(0);
  const Ints axes = c.ints(2);
  const Shape shifts = c.exact_dims(1, axes.size());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Dim size = x.dim(axes[i]), shift = mod(shifts[i], size);
    x = concat(c.b, {narrow(c.b, x, axes[i], size - shift, shift), narrow(c.b, x, axes[i], 0, size - shift)}, axes[i]);
  }
  return x;
}

Value convert_range(Call& c) {
  // A short range of integers is usually a list of axes, and must take part in the arithmetic on sizes.
  const Value range = arange(c.b, c.in(0), c.in(1), c.in(2), c.in(0).dtype());
  const bool is_short = is_integer(range.dtype()) && range.dim(0).max() <= 32;
  const auto known = is_short ? c.b.known_value(range) : std::nullopt;
  return known ? c.b.literal(*known) : range;
}

Value convert_lin_space(Call& c) {
  const Dim count = c.exact_dims(2, 1, 1)[0];
  const DType dtype = c.in(0).dtype();
  const Value step = divide(c.b, sub(c.b, c.in(1), c.in(0)), cast(c.b, dim_scalar(c.b, max(count - 1, 1)), dtype));
  return add(c.b, c.in(0), mul(c.b, cast(c.b, c.b.add(op::Iota{count}), dtype), step));
}

Value convert_band_part(Call& c) {
  const Value x = c.in(0);
  const Value rows = unsqueeze(c.b, c.b.add(op::Iota{x.dim(-2)}), {1}), columns = c.b.add(op::Iota{x.dim(-1)});
  const auto within = [&](Value distance, Value limit) {
    limit = cast(c.b, limit, DType::kInt64);
    return binary(c.b, BinaryFn::kOr, less_than(c.b, limit, 0.0), binary(c.b, BinaryFn::kLessEqual, distance, limit));
  };
  const Value in_band =
      binary(c.b, BinaryFn::kAnd, within(sub(c.b, rows, columns), c.in(1)), within(sub(c.b, columns, rows), c.in(2)));
  return where(c.b, in_band, x, scalar(c.b, x.dtype(), 0));
}

Value convert_list_diff(Call& c) {
  const Ints values = c.ints(0), removed = c.ints(1);
  Ints kept, positions;
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    if (std::find(removed.begin(), removed.end(), values[i]) != removed.end()) continue;
    kept.push_back(values[i]);
    positions.push_back(i);
  }
  if (!is_integer(c.in(0).dtype())) refuse("only integers are supported");
  return c.several({dims_tensor(c.b, to_shape(kept), c.in(0).dtype()),
                    dims_tensor(c.b, to_shape(positions), c.def.dtype("out_idx", DType::kInt32))});
}

Value convert_transpose(Call& c) {
  Ints perm = c.ints(1);
  for (std::int64_t& axis : perm) axis = normalize_axis(axis, c.in(0).rank());
  return transpose(c.b, c.in(0), perm);
}

Value convert_broadcast_args(Call& c) {
  const Shape shapes[] = {c.dims(0, 0), c.dims(1, 0)};
  return dims_tensor(c.b, c.b.broadcast_shapes(shapes), c.in(0).dtype());
}

Value filled_like(Call& c) { return full(c.b, c.in(0).dtype(), c.in(0).shape(), c.variant); }

Value convert_keep_all(Call& c) {
  return full(c.b, c.def.op == "Floor" ? c.def.dtype("T") : DType::kBool, c.dims(0, 0), 1);
}

constexpr OpRule kShapeRules[] = {
    {kKeepAll, convert_keep_all},
    {"BroadcastArgs", convert_broadcast_args},
    {"BroadcastTo", [](Call& c) { return expand(c.b, c.in(0), c.dims(1, 0)); }},
    {"Concat", convert_concat},
    {"ConcatV2", convert_concat, 1},
    {"ExpandDims", [](Call& c) { return unsqueeze(c.b, c.in(0), {c.integer(1)}); }},
    {"Fill", [](Call& c) { return expand(c.b, c.in(1), c.dims(0, 0)); }},
    {"LinSpace", convert_lin_space},
    {"ListDiff", convert_list_diff, 0, "out, idx"},
    {"MatrixBandPart", convert_band_part},
    {"MirrorPad", convert_pad},
    {"OnesLike", filled_like, 1},
    {"Pack", [](Call& c) { return stack(c.b, c.inputs, c.def.integer("axis")); }},
    {"Pad", convert_pad},
    {"PadV2", convert_pad},
    {"Range", convert_range},
    {"Rank", [](Call& c) { return dim_scalar(c.b, c.in(0).rank(), DType::kInt32); }},
    {"Reshape", convert_reshape},
    {"ReverseV2", convert_reverse},
    {"Roll", convert_roll},
    {"Shape", [](Call& c) { return shape_of(c, c.in(0)); }},
    {"ShapeN", convert_shape_n},
    {"Size", [](Call& c) { return dim_scalar(c.b, product(c.in(0).shape()), c.def.dtype("out_type", DType::kInt32)); }},
    {"Slice", convert_slice},
    {"Split", convert_split},
    {"SplitV", convert_split_v},
    {"Squeeze", convert_squeeze},
    {"StridedSlice", convert_strided_slice},
    {"Tile", [](Call& c) { return tile(c.b, c.in(0), c.exact_dims(1, c.in(0).rank(), 0)); }},
    {"Transpose", convert_transpose},
    {"Unpack", convert_unpack},
    {"VariableShape", [](Call& c) { return shape_of(c, c.in(0)); }},
    {"ZerosLike", filled_like, 0},
};

}  // namespace

std::span<const OpRule> shape_rules() { return kShapeRules; }

}  // namespace kiln::tensorflow
