// Steps that move elements, and so keep them exact.
#include <algorithm>
#include <utility>

#include "random_graphs/generator.hpp"

namespace kiln::harness {
namespace {

void step_transpose(Generator& g, const Item& x) {
  Ints perm = axis_range(0, x.value.rank());
  for (int i = g.chance(0.5); i < std::ssize(perm); ++i) std::swap(perm[i], perm[g.between(i, std::ssize(perm) - 1)]);
  g.keep(transpose(g.m, x.value, perm), x.exact);
}

/// Merges two axes, splits one, or adds one.
void step_reshape(Generator& g, const Item& x) {
  Shape shape = x.value.shape();
  const int axis = g.axis_of(x.value);
  if (axis > 0 && g.chance(0.5)) {
    shape[axis - 1] = shape[axis - 1] * shape[axis];
    shape.erase(shape.begin() + axis);
  } else {
    const std::int64_t wanted = g.between(1, 4), factor = exact_div(shape[axis], wanted) ? wanted : 1;
    shape[axis] = floor_div(shape[axis], factor);
    shape.insert(shape.begin() + axis + g.between(0, 1), factor);
  }
  g.keep(reshape(g.m, x.value, shape), x.exact);
}

void step_slice(Generator& g, const Item& x) {
  const auto bound = [&](double often) {
    return g.chance(often) ? std::optional<Dim>(g.between(-3, 3)) : std::nullopt;
  };
  Value result = x.value;
  for (const std::int64_t axis : g.axes_of(result)) {
    const std::optional<Dim> start = bound(0.4), stop = bound(0.2);
    result = slice(g.m, result, axis, start, stop, g.one_of({1, 1, 1, 2, 3, -1, -2}));
  }
  g.keep(result, x.exact);
}

void step_split(Generator& g, const Item& x) {
  const int axis = g.axis_of(x.value);
  const Dim half = floor_div(x.value.dim(axis), 2);
  for (const Value part : split(g.m, x.value, axis, {half, x.value.dim(axis) - half})) g.keep(part, x.exact);
}

void step_concat(Generator& g, const Item& x) {
  const int axis = g.axis_of(x.value);
  std::vector<Value> parts = {x.value};
  bool exact = x.exact;
  for (std::int64_t more = g.between(1, 2); more > 0; --more) {
    const Item other = g.partner(x.value);
    const Value whole = expand(g.m, other.value, x.value.shape());
    parts.insert(parts.begin() + g.between(0, 1), g.chance(0.3) ? slice(g.m, whole, axis, 1, {}) : whole);
    exact = exact && other.exact;
  }
  g.keep(concat(g.m, parts, axis), exact);
}

void step_pad(Generator& g, const Item& x) {
  using enum PadMode;
  op::Pad pad{g.one_of({kConstant, kConstant, kEdge, kReflect, kSymmetric, kWrap}), Shape(x.value.rank()),
              Shape(x.value.rank())};
  for (const std::int64_t axis : g.axes_of(x.value)) {
    const std::int64_t least = x.value.dim(axis).min(),
                       most = pad.mode == kConstant ? 2 : std::clamp<std::int64_t>(least - 1, 0, 2);
    pad.begin[axis] = g.between(pad.mode == kConstant && least > 1 ? -1 : 0, most);
    pad.end[axis] = g.between(0, most);
  }
  g.keep(g.m.add(pad, {x.value, scalar(g.m, g.dtype, g.chance(0.6) ? 0 : g.number())}), x.exact);
}

void step_tile(Generator& g, const Item& x) {
  Shape repeats(x.value.rank(), 1);
  repeats[g.axis_of(x.value)] = g.between(2, 3);
  g.keep(tile(g.m, x.value, repeats), x.exact);
}

/// Indices for an axis of at least `size`, fed or constant.
Value random_indices(Generator& g, const Ints& shape, std::int64_t size) {
  const DType type = g.one_of({kI32, kI64});
  const Range range{static_cast<double>(-size), static_cast<double>(size - 1)};
  return g.chance(0.5) ? g.m.input(type, to_shape(shape), range) : g.m.weight(type, shape, range);
}

void step_gather(Generator& g, const Item& x) {
  const int axis = g.axis_of(x.value);
  if (!is_filled(x.value, axis)) return;
  const std::int64_t size = x.value.dim(axis).min();
  if (axis == 0 && g.chance(0.5))
    return g.keep(g.m.add(op::GatherND{}, {x.value, random_indices(g, {3, 1}, size)}), x.exact);
  g.keep(gather(g.m, x.value, random_indices(g, g.one_of<Ints>({{}, {1}, {3}, {2, 2}}), size), axis), x.exact);
}

/// Indices that count, forwards or backwards, as position embeddings have them.
void step_counted_gather(Generator& g, const Item& x) {
  const int axis = g.axis_of(x.value);
  if (!is_filled(x.value, axis)) return;
  const std::int64_t skipped = g.between(0, 1);
  Value indices = add(g.m, g.m.add(op::Iota{x.value.dim(axis) - skipped}), static_cast<double>(skipped));
  if (g.chance(0.2)) indices = sub(g.m, -1.0, indices);
  if (g.chance(0.3)) indices = expand(g.m, indices, {2, 1});
  g.keep(gather(g.m, x.value, indices, axis), x.exact);
}

/// As a class token is taken.
void step_one_row(Generator& g, const Item& x) {
  const int axis = g.axis_of(x.value);
  if (!is_filled(x.value, axis)) return;
  g.keep(narrow(g.m, x.value, axis, g.chance(0.5) ? 0 : x.value.dim(axis) - 1, 1), x.exact);
}

/// One index on each line, so that no two updates meet.
void step_scatter(Generator& g, const Item& x) {
  const int axis = g.axis_of(x.value);
  if (!is_filled(x.value, axis)) return;
  const Value updates = unary(g.m, UnaryFn::kNeg, narrow(g.m, x.value, axis, 0, 1));
  const Value indices = expand(g.m, random_indices(g, {1}, x.value.dim(axis).min()), updates.shape());
  using enum ScatterFn;
  g.keep(g.m.add(op::ScatterElements{axis, g.one_of({kReplace, kAdd, kMul, kMax})}, {x.value, indices, updates}));
}

/// A size that only the data decides.
void step_compress(Generator& g, const Item& x) {
  if (!x.exact) return;
  const Value found = g.m.add(op::NonZero{g.m.fresh_symbol("count")}, {less_than(g.m, x.value, g.number())});
  const Value chosen = g.m.add(op::GatherND{}, {x.value, transpose(g.m, found, {1, 0})});
  g.keep(unary(g.m, UnaryFn::kTanh, chosen));
}

/// Sizes and positions as data.
void step_positions(Generator& g, const Item& x) {
  const int axis = g.axis_of(x.value);
  const Dim size = x.value.dim(axis);
  const Value positions = along_axis(g.m, g.m.add(op::Iota{size}), axis, x.value.rank());
  const Value is_early = less_than(g.m, positions, dim_scalar(g.m, floor_div(size, 2)));
  g.keep(where(g.m, is_early, x.value, scalar(g.m, g.dtype, g.number())), x.exact);
}

}  // namespace

std::vector<Step> movement_steps() {
  return {step_transpose, step_transpose, step_transpose,      step_reshape, step_reshape,
          step_reshape,   step_slice,     step_split,          step_concat,  step_concat,
          step_pad,       step_pad,       step_tile,           step_gather,  step_scatter,
          step_compress,  step_positions, step_counted_gather, step_one_row};
}

}  // namespace kiln::harness
