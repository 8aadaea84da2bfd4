// A Gather whose indices only count positions is a view of its data.
#include <algorithm>
#include <functional>

#include "passes/axes.hpp"
#include "passes/match.hpp"
#include "passes/positions.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// The axes along which positions change.
Ints counting_axes(const Positions& positions) {
  Ints axes = axis_range(0, std::ssize(positions.strides));
  std::erase_if(axes, [&](std::int64_t axis) { return positions.strides[axis] == 0; });
  return axes;
}

/// What the Gather would refuse as an index out of range becomes a guard. None if it is sure to.
Value guarded_narrow(Builder& b, Value x, int axis, const Dim& start, const Dim& size) {
  const Dim spare = x.dim(axis) - start - size;
  if (start.max() < 0 || spare.max() < 0 || (start + size).min() > x.dim(axis).max()) return {};
  b.require(0, Relation::kLessEqual, start, "an index is out of range");
  b.require(start + size, Relation::kLessEqual, x.dim(axis), "an index is out of range");
  return narrow(b, x, axis, start, size);
}

/// `window` in the shape of `result`, whose axes from `first` are those of the indices.
Value spread_over_indices(Builder& b, Value window, Value result, int first, int index_rank, const Ints& counting) {
  if (!window) return {};
  Shape shape = result.shape();
  for (int axis = 0; axis < index_rank; ++axis) shape[first + axis] = 1;
  for (const std::int64_t axis : counting) shape[first + axis] = result.dim(first + axis);
  return b.add(op::Expand{result.shape()}, {reshape(b, window, shape)});
}

Value gather_as_view(Rewriter& rewriter, Value result) {
  Builder& b = rewriter.builder();
  Value data = rewriter[result.input(0)];
  const Value indices = result.input(1);
  const auto positions = as_positions(indices, indices.shape());
  // With no indices at all, none is out of range.
  if (!positions || product(indices.shape()) == 0) return {};
  const auto [axis, from_end] = *result.as<op::Gather>();
  const Ints counting = counting_axes(*positions);
  const Shape strides = permute(positions->strides, counting), sizes = permute(indices.shape(), counting);
  Dim start = positions->offset;
  if (from_end && counting.empty() && start.max() < 0) {
    start = start + data.dim(axis);
  } else if (start.min() < 0 || counting.size() > 2 || (!counting.empty() && strides.back() != 1)) {
    return {};
  }
  if (counting.size() == 2) {  // Rows and columns of a flattened matrix.
    if (start != 0 || sizes[0] * strides[0] != data.dim(axis)) return {};
    Shape shape = data.shape();
    shape[axis] = strides[0];
    shape.insert(shape.begin() + axis, sizes[0]);
    data = merged_reshape(b, data, shape);
  }
  const Value window = guarded_narrow(b, data, axis + (counting.size() == 2), start, sizes.empty() ? 1 : sizes.back());
  return spread_over_indices(b, window, result, axis, indices.rank(), counting);
}

/// Each coordinate counts along an axis of its own, in order.
Value gather_nd_as_view(Rewriter& rewriter, Value result) {
  const Value indices = result.input(1);
  const auto* concat = indices.as<op::Concat>();
  if (!concat || concat->axis != indices.rank() - 1 || result.as<op::GatherND>()->batch_dims != 0) return {};
  Ints counting;
  Shape starts;
  for (const Value coordinate : indices.node().inputs) {
    const auto positions = as_positions(coordinate, coordinate.shape());
    if (!positions || coordinate.dim(-1) != 1 || positions->offset.min() < 0) return {};
    const Ints own = counting_axes(*positions);
    if (own.size() > 1 || (!own.empty() && positions->strides[own[0]] != 1)) return {};
    starts.push_back(positions->offset);
    counting.push_back(own.empty() ? -1 : own[0]);
  }
  Ints varying = counting;
  std::erase(varying, -1);
  if (std::adjacent_find(varying.begin(), varying.end(), std::greater_equal<>()) != varying.end()) return {};
  Builder& b = rewriter.builder();
  Value window = rewriter[result.input(0)];
  for (int axis = 0; window && axis < std::ssize(counting); ++axis) {
    window = guarded_narrow(b, window, axis, starts[axis], counting[axis] < 0 ? 1 : indices.dim(counting[axis]));
  }
  return spread_over_indices(b, window, result, 0, indices.rank() - 1, varying);
}

}  // namespace

Graph eliminate_gathers(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) {
    return replace_with(node.op.is<op::Gather>()     ? gather_as_view(rewriter, node.output())
                        : node.op.is<op::GatherND>() ? gather_nd_as_view(rewriter, node.output())
                                                     : Value{});
  });
}

}  // namespace kiln
