// Constants, and ops that rearrange a tensor.
#include <algorithm>

#include "ir/requirement.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

Value constant_op(Builder& b, const Call& c) {
  expect_count(c.attributes().size(), 1, "its list of attributes");
  const std::string_view kind = c.attributes()[0].name;
  if (kind == "value_int") return b.literal(Tensor::from_ints(DType::kInt64, {}, {c.integer(kind)}));
  if (kind == "value_float") return scalar(b, DType::kFloat32, c.real(kind));
  if (kind == "value_ints") {
    const Ints values = c.integers(kind);
    return b.literal(Tensor::from_ints(DType::kInt64, {std::ssize(values)}, values));
  }
  if (kind == "value_floats") {
    const std::vector<double> values = c.reals(kind);
    return b.literal(Tensor::from_doubles(DType::kFloat32, {std::ssize(values)}, values));
  }
  return c.scope().constant(c.node().outputs.at(0), c.stored_tensor(kind));
}

Value constant_of_shape_op(Builder& b, const Call& c) {
  const Value fill =
      c.has("value") ? c.scope().constant("value", c.stored_tensor("value")) : scalar(b, DType::kFloat32, 0);
  return expand(b, reshape(b, fill, {}), c.dims(0, 0));
}

Value range_op(Builder& b, const Call& c) {
  return cast(b, arange(b, widen(b, c.scalar(0)), widen(b, c.scalar(1)), widen(b, c.scalar(2))), c[0].dtype());
}

Items dropout_op(Builder& b, const Call& c) {
  const bool training = c.optional(2) && c.known_integer(2) != 0;
  if (training && (!c.optional(1) || c.known(1).to_doubles() != std::vector<double>{0})) {
    refuse_form("training mode is not supported; export the model for inference");
  }
  return {c[0], c.wants(1) ? full(b, c.opset() < 10 ? c[0].dtype() : DType::kBool, c[0].shape(), 1) : Value()};
}

Value shape_op(Builder& b, const Call& c) {
  const std::int64_t rank = c[0].rank();
  const auto bound = [&](std::int64_t at) {
    return static_cast<int>(std::clamp<std::int64_t>(at < 0 ? at + rank : at, 0, rank));
  };
  const int start = bound(c.integer("start", 0));
  return dims_tensor(b, sizes_between(c[0], start, std::max(start, bound(c.integer("end", rank)))));
}

/// Resolves the entries 0 and -1 in a target shape that only the run will know.
Shape resolved_at_run_time(Builder& b, Value x, Value target, std::size_t rank, bool copy_zeros) {
  Shape kept = x.shape();
  kept.resize(rank, 0);
  if (copy_zeros) target = where(b, equal_to(b, target, 0.0), dims_tensor(b, kept), target);
  return inferred_at_run_time(b, x, target);
}

Value reshape_op(Builder& b, const Call& c) {
  const Value x = c[0];
  const bool copy_zeros = !c.flag("allowzero");
  const bool from_data = c.optional(1) && !c[1].as<op::Dims>() && !b.known_value(c[1]);
  Shape shape = c.has("shape") ? to_shape(c.integers("shape")) : c.dims(1);
  const Shape found = from_data
                          ? resolved_at_run_time(b, x, reshape(b, cast(b, c[1], DType::kInt64), {std::ssize(shape)}),
                                                 shape.size(), copy_zeros)
                          : Shape();
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (copy_zeros && shape[i] == 0) {
      shape[i] = x.dim(static_cast<std::int64_t>(i));
    } else if (from_data && !shape[i].is_constant() && shape[i].min() < 0) {
      shape[i] = found[i];
    }
  }
  return reshape_inferred(b, x, shape);
}

Value flatten_op(Builder& b, const Call& c) {
  const int rank = c[0].rank();
  return flatten(b, c[0], c.integer("axis", 1) == rank ? rank : c.axis(rank, 1));
}

Value squeeze_op(Builder& b, const Call& c) {
  Ints axes = c.known_list("axes", 1).value_or(Ints());
  if (!axes.empty()) return squeeze(b, c[0], axes);
  for (int axis = 0; axis < c[0].rank(); ++axis) {
    if (c.scope().decide(is_one(b, c[0].dim(axis)))) axes.push_back(axis);
  }
  return squeeze(b, c[0], axes);
}

/// (x, condition) -> x. The Python package writes it for a PyTorch module's conditions on sizes and its assertions.
Value require_op(Builder& b, const Call& c) {
  if (c.flag("on_data")) return required(b, c[0], cast(b, c[1], DType::kBool), std::string(c.text("reason")));
  b.require(c.dim(1), Relation::kEqual, 1, printable(c.text("reason")));
  return c[0];
}

Value unsqueeze_op(Builder& b, const Call& c) {
  const std::optional<Ints> axes = c.known_list("axes", 1);
  if (!axes) refuse("the axes are missing");
  return unsqueeze(b, c[0], *axes);
}

Value transpose_op(Builder& b, const Call& c) {
  Ints reversed = axis_range(0, c[0].rank());
  std::reverse(reversed.begin(), reversed.end());
  return transpose(b, c[0], ordered_axes(c.integers("perm", reversed), c[0].rank()));
}

Value concat_op(Builder& b, const Call& c) {
  // PyTorch lets an empty vector join tensors of any rank, and its exports keep one as a cache's first state.
  std::vector<Value> parts = c.tensors();
  std::erase_if(parts, [](Value part) { return part.shape() == Shape{0}; });
  return parts.empty() ? c[0] : concat(b, parts, c.integer("axis"));
}

Items split_op(Builder& b, const Call& c) {
  const int axis = c.axis(c[0].rank(), 0);
  const Dim& total = c[0].dim(axis);
  const std::int64_t count = std::ssize(c.node().outputs);
  Shape sizes = c.dims_list("split", 1, 0).value_or(Shape());
  if (sizes.empty()) {
    if (c.integer("num_outputs", count) != count) refuse("num_outputs differs from its {} outputs", count);
    const Dim each = c.opset() < 18 ? equal_share(b, total, count, "the axis to split") : ceil_div(total, Dim(count));
    sizes.assign(static_cast<std::size_t>(count), each);
    if (c.opset() >= 18) sizes.back() = total - each * (count - 1);
  }
  expect_count(sizes.size(), c.node().outputs.size(), "split");
  const std::vector<Value> parts = split(b, c[0], axis, sizes);
  return {parts.begin(), parts.end()};
}

/// Whether it is `table[past : past + new]`, by which a decoder takes its positions. Were that clamped, as a Slice is,
/// every later size would depend on the past.
bool takes_new_positions(const Call& c, const Dim& rows, const Dim& start, const Dim& end) {
  const Shape& pasts = c.scope().import().cache_lengths;
  return rows.is_constant() && std::ranges::count(pasts, start) > 0 && (end - start).min() >= 0 &&
         (end - start).max() > 0 && std::ranges::count((end - start).symbols(), start) == 0;
}

Value slice_op(Builder& b, const Call& c) {
  Value x = c[0];
  const std::optional<Ints> given_axes = c.known_list("axes", 3);
  // A bound that was itself sliced out at run time, as offsets[i:i+1] is, has a length that only the run confirms.
  const auto bounds = [&](std::string_view name, std::size_t index) -> std::optional<Shape> {
    if (!c.optional(index) || is_static(c[index].shape())) return c.dims_list(name, index);
    return b.dims(reshape(b, c[index], {given_axes ? std::ssize(*given_axes) : 1}));
  };
  const std::optional<Shape> starts = bounds("starts", 1), ends = bounds("ends", 2);
  if (!starts || !ends) refuse("starts and ends are required");
  const Ints axes = ordered_axes(given_axes.value_or(axis_range(0, std::ssize(*starts))), x.rank());
  const Ints steps = c.optional(4) ? c.known(4).to_ints() : Ints(axes.size(), 1);
  for (const std::size_t count : {starts->size(), ends->size(), steps.size()}) {
    expect_count(count, axes.size(), "each of starts, ends and steps");
  }
  // Exporters write "to the end" as the extreme of int32 or int64.
  const auto beyond = [](const Dim& bound, std::int64_t sign) {
    return bound.is_constant() &&
           (sign > 0 ? bound.value() == INT32_MAX || bound.value() > INT64_MAX / 4
                     : bound.value() == INT32_MIN || bound.value() == -INT32_MAX || bound.value() < INT64_MIN / 4);
  };
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t step = std::clamp(steps[i], INT64_MIN / 4, INT64_MAX / 4);
    const Dim &start = (*starts)[i], &end = (*ends)[i];
    if (step < 0) {
      // Unlike NumPy's, a start before the axis takes element 0. To ONNX Runtime, either extreme means "to the end".
      const Dim size = x.dim(axes[i]);
      const Dim first = beyond(start, -1) ? 0 : start.min() < -1 ? max(start, -size) : start;
      x = slice(b, x, axes[i], beyond(start, 1) ? std::nullopt : std::optional(first),
                beyond(end, 1) || beyond(end, -1) ? std::nullopt : std::optional(end), step);
    } else if (beyond(start, 1) || beyond(end, -1)) {
      x = narrow(b, x, axes[i], 0, 0);
    } else if (step == 1 && !beyond(end, step) && takes_new_positions(c, x.dim(axes[i]), start, end)) {
      b.require(end, Relation::kLessEqual, x.dim(axes[i]), "the text must fit the model's table of positions");
      x = narrow(b, x, axes[i], start, end - start);
    } else {
      x = slice(b, x, axes[i], beyond(start, -1) ? std::nullopt : std::optional(start),
                beyond(end, step) ? std::nullopt : std::optional(end), step);
    }
  }
  return x;
}

Value pad_op(Builder& b, const Call& c) {
  const Value x = c[0];
  const Ints axes = c.optional(3) ? ordered_axes(c.known(3).to_ints(), x.rank()) : axis_range(0, x.rank());
  const Shape pads = c.dims_list("pads", 1).value_or(Shape());
  expect_count(pads.size(), 2 * axes.size(), "pads");
  op::Pad pad{static_cast<PadMode>(c.choice("mode", {"constant", "edge", "reflect", "symmetric", "wrap"})),
              Shape(x.shape().size(), 0), Shape(x.shape().size(), 0)};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    pad.begin[axes[i]] = pads[i];
    pad.end[axes[i]] = pads[i + axes.size()];
  }
  const bool has_fill = c.optional(2) && product(c[2].shape()) != 0;
  return b.add(pad, {x, has_fill ? c.scalar(2) : scalar(b, x.dtype(), c.real("value", 0))});
}

Value center_crop_pad_op(Builder& b, const Call& c) {
  const Value x = c[0];
  const Ints axes = ordered_axes(c.integers("axes", axis_range(0, x.rank())), x.rank());
  const Shape sizes = c.dims(1, 0);
  expect_count(sizes.size(), axes.size(), "shape");
  Shape begin(x.shape().size(), 0), end = begin;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Dim growth = sizes[i] - x.dim(axes[i]);
    begin[axes[i]] = floor_div(max(growth, 0), 2) - floor_div(max(-growth, 0), 2);
    end[axes[i]] = growth - begin[axes[i]];
  }
  return pad_constant(b, x, begin, end, scalar(b, x.dtype(), 0));
}

template <Value (*move)(Builder&, Value, std::int64_t, bool)>
Value move_blocks_op(Builder& b, const Call& c) {
  return move(b, c[0], c.positive("blocksize"), c.choice("mode", {"DCR", "CRD"}) == 0);
}

}  // namespace

Rules shape_rules() {
  return {
      {"Constant", constant_op, "value sparse_value value_int value_ints value_float value_floats"},
      {"ConstantOfShape", constant_of_shape_op, "value"},
      {"Range", range_op, "stash_type"},
      {"Identity", [](Builder&, const Call& c) { return c.items().empty() ? Items{c[0]} : Items{c.items()[0]}; }},
      {"Dropout", dropout_op, "ratio seed is_test"},
      {"Shape", shape_op, "start end"},
      {"Size", [](Builder& b, const Call& c) { return dim_scalar(b, product(c[0].shape())); }},
      {"Reshape", reshape_op, "allowzero shape"},
      {"Flatten", flatten_op, "axis"},
      {"Squeeze", squeeze_op, "axes"},
      {"Unsqueeze", unsqueeze_op, "axes"},
      {"tensorkiln.Require", require_op, "on_data reason"},
      {"Transpose", transpose_op, "perm"},
      {"Expand", [](Builder& b, const Call& c) { return expand(b, c[0], c.dims(1, 0)); }},
      {"Tile", [](Builder& b, const Call& c) { return tile(b, c[0], c.dims(1, 0)); }},
      {"Concat", concat_op, "axis"},
      {"Split", split_op, "axis split num_outputs"},
      {"Slice", slice_op, "starts ends axes"},
      {"Pad", pad_op, "mode pads value"},
      {"CenterCropPad", center_crop_pad_op, "axes"},
      {"DepthToSpace", move_blocks_op<depth_to_space>, "blocksize mode"},
      {"SpaceToDepth", move_blocks_op<space_to_depth>, "blocksize mode"},
  };
}

}  // namespace kiln::onnx
