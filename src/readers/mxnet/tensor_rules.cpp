// Ops that make, rearrange, index and multiply tensors.
#include <cmath>

#include "readers/mxnet/rules.hpp"

namespace kiln::mxnet {
namespace {

/// 0 keeps a size, -1 is inferred, -2 keeps all the rest, -3 merges two, and -4 splits one into the next two codes.
Shape decode_reshape(const Shape& from, const Ints& codes) {
  Shape shape;
  std::size_t used = 0;
  const auto next = [&] {
    if (used >= from.size()) refuse("the shape {} does not fit {}", to_string(codes), to_string(from));
    return from[used++];
  };
  for (std::size_t i = 0; i < codes.size(); ++i) {
    if (codes[i] == 0) {
      shape.push_back(next());
    } else if (codes[i] == -2) {
      while (used < from.size()) shape.push_back(next());
    } else if (codes[i] == -3) {
      shape.push_back(next() * next());
    } else if (codes[i] == -4 && i + 2 < codes.size()) {
      const Dim whole = next(), first = codes[i + 1], second = codes[i + 2];
      shape.insert(shape.end(),
                   {first == -1 ? floor_div(whole, second) : first, second == -1 ? floor_div(whole, first) : second});
      i += 2;
    } else {
      shape.emplace_back(codes[i]);
      ++used;
    }
  }
  return shape;
}

Value reshape_rule(Builder& b, const Call& c) {
  Ints codes = c.integers("shape");
  Shape from = c[0].shape();
  if (codes.empty()) {
    // In the oldest form, 0 is the size to infer.
    Shape target = to_shape(c.integers("target_shape"));
    if (c.flag("keep_highest") && !target.empty()) target[0] = c[0].dim(0);
    std::replace(target.begin(), target.end(), Dim(0), Dim(-1));
    return reshape_inferred(b, c[0], target);
  }
  if (!c.flag("reverse")) return reshape_inferred(b, c[0], decode_reshape(from, codes));
  const Shape reversed = decode_reshape({from.rbegin(), from.rend()}, {codes.rbegin(), codes.rend()});
  return reshape_inferred(b, c[0], {reversed.rbegin(), reversed.rend()});
}

Value reshape_like_rule(Builder& b, const Call& c) {
  const auto bound = [&](const char* name, Value x, int fallback) {
    const std::int64_t axis = c.integer(name, fallback);
    return axis == x.rank() ? x.rank() : normalize_axis(axis, x.rank());
  };
  const Shape sizes = sizes_between(c[1], bound("rhs_begin", c[1], 0), bound("rhs_end", c[1], c[1].rank()));
  return replace_axes(b, c[0], bound("lhs_begin", c[0], 0), bound("lhs_end", c[0], c[0].rank()), sizes);
}

Value reverse_axes(Builder& b, Value x) {
  const Ints axes = axis_range(0, x.rank());
  return transpose(b, x, {axes.rbegin(), axes.rend()});
}

Value swap_axes_rule(Builder& b, const Call& c) {
  Ints perm = axis_range(0, c[0].rank());
  std::swap(perm[normalize_axis(c.integer("dim1", 0), c[0].rank())],
            perm[normalize_axis(c.integer("dim2", 0), c[0].rank())]);
  return transpose(b, c[0], perm);
}

Value squeeze_rule(Builder& b, const Call& c) {
  Ints axes = c.integers("axis");
  for (int axis = 0; axis < c[0].rank() && c.integers("axis").empty(); ++axis) {
    if (c[0].dim(axis) == 1) axes.push_back(axis);
    if (!c[0].dim(axis).is_constant())
      b.require(2, Relation::kLessEqual, c[0].dim(axis), "a squeeze without axes would change the rank here");
  }
  return std::ssize(axes) == c[0].rank() ? reshape(b, c[0], {1}) : squeeze(b, c[0], axes);
}

Values split_rule(Builder& b, const Call& c) {
  const std::int64_t axis = c.integer("axis", 1), sections = c.integer("num_outputs|sections", 0);
  Values parts = sections > 0 ? split_evenly(b, c[0], axis, sections) : Values();
  const Ints starts = sections > 0 ? Ints() : c.integers("indices");
  for (std::size_t i = 0; i < starts.size(); ++i) {
    parts.push_back(
        slice(b, c[0], axis, starts[i], i + 1 < starts.size() ? std::optional<Dim>(starts[i + 1]) : std::nullopt));
  }
  for (Value& part : parts) part = c.flag("squeeze_axis") && part.rank() > 1 ? squeeze(b, part, {axis}) : part;
  return parts;
}

/// Entry `index` of a list in which None may stand.
std::optional<Dim> slice_bound(const Call& c, const char* name, std::size_t index) {
  const std::vector<double> bounds = c.reals(name);
  return index < bounds.size() && !std::isnan(bounds[index]) ? std::optional<Dim>(truncated(bounds[index]))
                                                             : std::nullopt;
}

Value slice_rule(Builder& b, const Call& c) {
  Value x = c[0];
  for (std::size_t i = 0; i < std::max<std::size_t>(c.reals("begin").size(), 1); ++i) {
    x = slice(b, x, c.integer("axis", i), slice_bound(c, "begin", i), slice_bound(c, "end", i),
              slice_bound(c, "step", i).value_or(1).value());
  }
  return x;
}

Value slice_like_rule(Builder& b, const Call& c) {
  Value x = c[0];
  for (const std::int64_t axis : axes_or_all(x, c.integers("axes"))) x = narrow(b, x, axis, 0, c[1].dim(axis));
  return x;
}

Value tile_rule(Builder& b, const Call& c) {
  Shape repeats = to_shape(c.integers("reps"));
  while (std::ssize(repeats) < c[0].rank()) repeats.insert(repeats.begin(), 1);
  return tile(b, unsqueeze(b, c[0], axis_range(0, std::ssize(repeats) - c[0].rank())), repeats);
}

Value repeat_along(Builder& b, Value x, int axis, std::int64_t count) {
  Shape repeats(x.rank() + 1, 1);
  repeats[axis + 1] = count;
  return replace_axes(b, tile(b, unsqueeze(b, x, {axis + 1}), repeats), axis, axis + 2, {x.dim(axis) * count});
}

Value repeat_rule(Builder& b, const Call& c) {
  const Value x = c.has("axis") ? c[0] : reshape_inferred(b, c[0], {-1});
  return repeat_along(b, x, normalize_axis(c.integer("axis", 0), x.rank()), c.integer("repeats"));
}

Value broadcast_rule(Builder& b, const Call& c) {
  Ints axes = c.integers("axis|lhs_axes");
  Shape sizes = to_shape(c.integers("shape|size")), shape = c[0].shape();
  if (c.optional(1)) {
    for (const std::int64_t axis : c.has("rhs_axes") ? c.integers("rhs_axes") : axis_range(0, c[1].rank()))
      sizes.push_back(c[1].dim(axis));
  }
  if (axes.empty()) axes = axis_range(0, std::ssize(sizes));
  if (axes.size() != sizes.size()) refuse("the axes {} do not match the sizes {}", to_string(axes), to_string(sizes));
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (sizes[i] != 0) shape[normalize_axis(axes[i], c[0].rank())] = sizes[i];
  }
  return b.add(op::Expand{shape}, {c[0]});
}

// A size of 0 is one that MXNet infers from what the tensor meets, as the batch of a first state; 1 broadcasts to that.
Value fill_rule(Builder& b, const Call& c) {
  Shape shape = to_shape(c.integers("shape"));
  std::replace(shape.begin(), shape.end(), Dim(0), Dim(1));
  return full(b, dtype_attribute(c), shape, c.real("value", c.type() == "_ones"));
}

Value arange_rule(Builder& b, const Call& c) {
  if (c.flag("infer_range")) unsupported("infer_range");
  const double step = c.real("step", 1), start = c.has("stop") ? c.real("start", 0) : 0;
  const Value counted = counting(b, truncated(std::ceil((c.real("stop|start") - start) / step)));
  const DType dtype = dtype_attribute(c);
  const auto typed = [&](double number) { return is_float(dtype) ? number : std::trunc(number); };
  const Value numbers = affine(b, cast(b, counted, DType::kFloat64), typed(step), typed(start));
  return repeat_along(b, cast(b, numbers, dtype), 0, c.integer("repeat", 1));
}

Value arange_like_rule(Builder& b, const Call& c) {
  const Shape shape = c.has("axis") ? Shape{c[0].dim(c.integer("axis"))} : c[0].shape();
  Value counted = counting(b, product(shape));
  if (c.integer("repeat", 1) != 1) counted = divide(b, counted, c.real("repeat"));
  return reshape(b, affine(b, cast(b, counted, c[0].dtype()), c.real("step", 1), c.real("start", 0)), shape);
}

/// Indices that are out of range are clipped, wrap around, or are an error.
Value bounded_indices(Builder& b, const Call& c, Value indices, const Dim& size) {
  const Value whole = cast(b, indices, DType::kInt64);
  if (c.text("mode") == "wrap") return binary(b, BinaryFn::kMod, whole, dim_scalar(b, size));
  if (c.text("mode") == "raise") return forward_only(b, whole);
  const Value last = dim_scalar(b, size - 1);
  return minimum(b, maximum(b, whole, 0.0), last);
}

Value take_rule(Builder& b, const Call& c) {
  const std::int64_t axis = c.integer("axis", 0);
  return gather(b, c[0], bounded_indices(b, c, c[1], c[0].dim(axis)), axis);
}

Value pick_rule(Builder& b, const Call& c) {
  const int axis = normalize_axis(c.integer("axis", -1), c[0].rank());
  Shape shape = c[0].shape();
  shape[axis] = 1;
  const Value indices = reshape(b, bounded_indices(b, c, c[1], c[0].dim(axis)), shape);
  const Value picked = b.add(op::GatherElements{axis}, {c[0], indices});
  return c.flag("keepdims") || picked.rank() == 1 ? picked : squeeze(b, picked, {axis});
}

Value one_hot_rule(Builder& b, const Call& c) {
  const Value is_hot = one_hot(b, c[0], c.integer("depth"));
  return keep_where(b, is_hot, scalar(b, dtype_attribute(c), c.real("on_value", 1)), c.real("off_value", 0));
}

/// Contracts the last axis of the first operand with the first of the second; a transpose moves that axis across.
Value dot_rule(Builder& b, const Call& c) {
  const Value x = c.flag("transpose_a") ? move_axis(b, c[0], 0, -1) : c[0];
  const Value y = c.flag("transpose_b") ? move_axis(b, c[1], -1, 0) : c[1];
  Shape shape = sizes_between(x, 0, x.rank() - 1);
  for (const Dim& size : sizes_between(y, 1, y.rank())) shape.push_back(size);
  const Value rows = flatten(b, x, x.rank() - 1);
  return reshape(b, matmul(b, rows, flatten(b, y, 1)), shape.empty() ? Shape{1} : shape);
}

Value batch_dot_rule(Builder& b, const Call& c) {
  const std::int64_t rows = c.integer("axis", -2);
  const Value x = move_axis(b, c[0], rows, -2), y = move_axis(b, c[1], rows, -2);
  const Value product = product_of_matrices(b, x, y, c.flag("transpose_a"), c.flag("transpose_b"));
  return affine(b, move_axis(b, product, -2, rows), c.real("alpha", 1));
}

}  // namespace

std::vector<Rule> tensor_rules() {
  using B = Builder&;
  using C = const Call&;
  return {
      {"Reshape|reshape", reshape_rule},
      {"reshape_like", reshape_like_rule},
      {"Flatten|flatten", [](B b, C c) { return flatten(b, c[0], 1); }},
      {"transpose",
       [](B b, C c) {
         return c.integers("axes").empty() ? reverse_axes(b, c[0]) : transpose(b, c[0], c.integers("axes"));
       }},
      {"SwapAxis|swapaxes", swap_axes_rule},
      {"expand_dims", [](B b, C c) { return unsqueeze(b, c[0], {c.integer("axis")}); }},
      {"squeeze", squeeze_rule},
      {"Concat|concat|_rnn_param_concat", [](B b, C c) { return concat(b, c.all(), c.integer("dim", 1)); }},
      {"stack", [](B b, C c) { return stack(b, c.all(), c.integer("axis", 0)); }},
      {"SliceChannel|split|_split_v2", split_rule},
      {"slice|crop|slice_axis", slice_rule},
      {"slice_like", slice_like_rule},
      {"reverse|flip", [](B b, C c) { return flip(b, c[0], c.integers("axis")); }},
      {"tile", tile_rule},
      {"repeat", repeat_rule},
      {"broadcast_to|broadcast_axis|broadcast_axes|broadcast_like", broadcast_rule},
      {"shape_array", [](B b, C c) { return dims_tensor(b, c[0].shape()); }},
      {"size_array", [](B b, C c) { return dims_tensor(b, {product(c[0].shape())}); }},
      {"_zeros|_zeros_without_dtype|_ones|_full", fill_rule},
      {"zeros_like|ones_like", [](B b, C c) { return full(b, c[0].dtype(), c[0].shape(), c.type() == "ones_like"); }},
      {"_arange", arange_rule},
      {"_contrib_arange_like", arange_like_rule},
      {"take", take_rule},
      {"Embedding", [](B b, C c) { return gather(b, c[1], bounded_indices(b, c, c[0], c[1].dim(0)), 0); }},
      {"pick|batch_take|choose_element_0index", pick_rule},
      {"gather_nd", [](B b, C c) { return b.add(op::GatherND{}, {c[0], move_axis(b, as_indices(b, c[1]), 0, -1)}); }},
      {"one_hot", one_hot_rule},
      {"dot", dot_rule},
      {"batch_dot|_linalg_gemm2|linalg_gemm2", batch_dot_rule},
  };
}

}  // namespace kiln::mxnet
