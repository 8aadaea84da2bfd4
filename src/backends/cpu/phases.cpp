#include "backends/cpu/phases.hpp"

#include "passes/match.hpp"

namespace kiln::cpu {

bool Phases::suit(const Node& transposed) {
  const Window& window = transposed.op.as<op::ConvTranspose>()->window;
  for (std::size_t axis = 0; axis < window.strides.size(); ++axis) {
    if (window.strides[axis] != 1 && window.dilations[axis] != 1) return false;
  }
  return is_static(transposed.inputs[1].shape()) && product(transposed.inputs[1].shape()) != 0;
}

Phases::Phases(const Node& transposed)
    : op_(*transposed.op.as<op::ConvTranspose>()), result_(transposed.output().shape()) {
  const Ints weights = static_sizes(transposed.inputs[1].shape());
  kernel_.assign(weights.begin() + 1, weights.end() - 1);
  for (std::size_t axis = 0; axis < kernel_.size(); ++axis) {
    const std::int64_t least_reach =
        (std::max<std::int64_t>(kernel_[axis] / stride(axis), 1) - 1) * op_.window.dilations[axis];
    skipped_.push_back(min(floor_div(op_.window.pads_begin[axis], stride(axis)), least_reach));
  }
}

/// [group, phase..., O / groups], reversed taps, C.
Value Phases::filters_of(Builder& b, Value split_weights, const std::vector<Run>& runs) const {
  const auto rank = std::ssize(runs);
  op::Slice part{Shape(split_weights.rank()), split_weights.shape(), Ints(split_weights.rank(), 1)};
  Shape merged = {split_weights.dim(0) * split_weights.dim(1)};
  Ints order = {0};
  for (std::int64_t axis = 0; axis < rank; ++axis) {
    const std::int64_t taps = 2 + 2 * axis, phases = taps + 1;
    part.starts[taps] = runs[axis].taps - 1;
    part.sizes[taps] = runs[axis].taps;
    part.steps[taps] = -1;
    part.starts[phases] = runs[axis].first;
    part.sizes[phases] = runs[axis].count;
    merged[0] = merged[0] * runs[axis].count;
    merged.emplace_back(runs[axis].taps);
    order.push_back(phases);
  }
  merged.push_back(split_weights.dim(-1));
  order.push_back(1);
  for (std::int64_t axis = 0; axis <= rank; ++axis) order.push_back(2 + 2 * axis);
  return fold_reshape(b, add_or_fold(b, op::Transpose{order}, {add_or_fold(b, part, {split_weights})}), merged);
}

Value Phases::convolve_runs(Builder& b, Value x, Value split_weights, const std::vector<Run>& runs) const {
  const int rank = static_cast<int>(kernel_.size());
  if (const std::size_t axis = runs.size(); axis < kernel_.size()) {
    const std::int64_t taps = kernel_[axis] / stride(axis), longer = kernel_[axis] % stride(axis);
    std::vector<Value> parts;
    for (const Run& run : {Run{0, longer, taps + 1}, Run{longer, stride(axis) - longer, taps}}) {
      if (run.count == 0 || run.taps == 0) continue;
      std::vector<Run> more = runs;
      more.push_back(run);
      parts.push_back(convolve_runs(b, x, split_weights, more));
    }
    const Value joined = concat(b, parts, rank + 2 + static_cast<int>(axis));
    if (taps > 0) return joined;
    op::Pad no_taps{PadMode::kConstant, Shape(joined.rank()), Shape(joined.rank())};
    no_taps.end[rank + 2 + axis] = stride(axis) - longer;
    return b.add(no_taps, {joined, scalar(b, joined.dtype(), 0)});
  }
  op::Conv conv = {.window = Window::plain(rank), .groups = op_.groups};
  conv.window.dilations = op_.window.dilations;
  for (int axis = 0; axis < rank; ++axis) {
    const Dim positions = ceil_div(op_.window.pads_begin[axis] + result_[axis + 1], Dim(stride(axis)));
    conv.window.pads_begin[axis] = (runs[axis].taps - 1) * op_.window.dilations[axis] - skipped_[axis];
    conv.window.pads_end[axis] = max(positions - x.dim(axis + 1), 0);
  }
  const Value y = b.add(conv, {x, filters_of(b, split_weights, runs)});
  Shape split(y.shape().begin(), y.shape().end() - 1);
  split.emplace_back(op_.groups);
  for (const Run& run : runs) split.emplace_back(run.count);
  split.push_back(split_weights.dim(1));
  return reshape(b, y, split);
}

Value Phases::convolve(Builder& b, Value x, Value weights) const {
  const auto rank = std::ssize(kernel_);
  if (weights.as<op::Cast>() != nullptr) weights = add_or_fold(b, weights.node().op, {weights.input(0)});
  op::Pad whole_strides{PadMode::kConstant, Shape(rank + 2), Shape(rank + 2)};
  Shape split = {op_.groups, weights.dim(0).value() / op_.groups};
  Ints order = {0};
  for (std::int64_t axis = 0; axis < rank; ++axis) {
    whole_strides.end[axis + 1] = round_up(kernel_[axis], stride(axis)) - kernel_[axis];
    split.insert(split.end(), {ceil_div(kernel_[axis], stride(axis)), stride(axis)});
    order.insert(order.end(), {1 + axis, rank + 2 + axis});
  }
  split.push_back(weights.dim(-1));
  order.insert(order.end(), {rank + 1, 2 * rank + 2});
  weights = fold_reshape(b, add_or_fold(b, whole_strides, {weights, scalar(b, weights.dtype(), 0)}), split);
  return transpose(b, convolve_runs(b, x, weights, {}), order);
}

Value Phases::interleave(Builder& b, Value phases) const {
  op::Slice crop = {Shape(result_.size()), result_, Ints(result_.size(), 1)};
  Shape interleaved = result_;
  for (std::size_t axis = 0; axis < kernel_.size(); ++axis) {
    interleaved[axis + 1] = phases.shape()[1 + 2 * axis] * stride(axis);
    crop.starts[axis + 1] = op_.window.pads_begin[axis] - skipped_[axis] * stride(axis);
  }
  return b.add(crop, {reshape(b, phases, interleaved)});
}

}  // namespace kiln::cpu
