#include "backends/cpu/microcode.hpp"
#include "backends/cpu/prepare.hpp"
#include "backends/cpu/steps.hpp"
#include "backends/reference/reference.hpp"
#include "ir/compose.hpp"
#include "ir/rewrite.hpp"

namespace kiln::cpu {
namespace {

using Simplifier = Value (*)(Builder& b, const Node& old, const std::vector<Value>& operands);

Value reduce_run_by_run(Builder& b, ReduceFn fn, Value x, const Ints& axes) {
  for (auto first = axes.begin(), end = first; first != axes.end(); first = end) {
    for (end = first + 1; end != axes.end() && *end == end[-1] + 1;) ++end;
    x = b.add(op::Reduce{fn, Ints(first, end)}, {x});
  }
  return x;
}

Value split_reduce(Builder& b, const Node& old, const std::vector<Value>& operands) {
  const op::Reduce& op = *old.op.as<op::Reduce>();
  return reduce_run_by_run(b, op.fn, operands[0], op.axes);
}

Value spell_out_softmax(Builder& b, const Node& old, const std::vector<Value>& operands) {
  return decompose(b, old.op, operands);
}

Value spell_out_norm(Builder& b, const Node& old, const std::vector<Value>& operands) {
  constexpr DType kFloat = DType::kFloat32;
  const op::Norm& op = *old.op.as<op::Norm>();
  const Value x = operands[0];
  const Value mean = op.rms ? scalar(b, kFloat, 0) : reduce_run_by_run(b, ReduceFn::kMean, x, op.axes);
  Program centred;
  const int first = centred.input(0, kFloat),
            difference = centred.binary(BinaryFn::kSub, first, centred.input(1, kFloat));

  Program squared = centred;
  squared.binary(BinaryFn::kMul, difference, difference);
  const Value variance = reduce_run_by_run(b, ReduceFn::kMean, b.add(op::Map{squared}, {x, mean}), op.axes);
  Value factor = unary(b, UnaryFn::kReciprocal, unary(b, UnaryFn::kSqrt, add(b, variance, op.epsilon)));
  if (operands.size() > 1) factor = mul(b, factor, cast(b, operands[1], kFloat));

  const int scaled = centred.binary(BinaryFn::kMul, difference, centred.input(2, kFloat));
  if (operands.size() < 3) return b.add(op::Map{centred}, {x, mean, factor});
  centred.binary(BinaryFn::kAdd, scaled, centred.input(3, kFloat));
  return b.add(op::Map{centred}, {x, mean, factor, cast(b, operands[2], kFloat)});
}

Value apply_epilogue(Builder& b, const Node& old, Value sums, const std::vector<Value>& operands) {
  const Program& epilogue = *epilogue_of(old.op);
  if (epilogue.empty()) return sums;
  std::vector<Value> inputs(operands.begin() + 1, operands.end());
  inputs[0] = sums;
  return b.add(op::Map{epilogue}, inputs);
}

/// A rare epilogue must not cost a product its kernel.
Value detach_epilogue(Builder& b, const Node& old, const std::vector<Value>& operands) {
  return apply_epilogue(b, old, b.add(with_epilogue(old.op, {}), {operands[0], operands[1]}), operands);
}

/// [O, kernel..., C] as the filters of each phase of the stride: [group, phase..., O / groups], reversed taps, C.
Value phase_filters(Builder& b, Value weights, const op::ConvTranspose& op, const Ints& taps) {
  const auto apply = [&](const Op& step, const std::vector<Value>& operands) {
    return operands[0].constant() != nullptr ? b.fold(step, operands)[0] : b.add(step, operands);
  };
  if (weights.as<op::Cast>() != nullptr) weights = apply(weights.node().op, {weights.input(0)});
  const Index rank = std::ssize(taps), outputs = weights.dim(0).value();
  Shape padding(rank + 2), split = {op.groups, outputs / op.groups};
  Shape merged = {outputs * element_count(op.window.strides)};
  op::Slice reversed = {.starts = {0}, .steps = {1}};
  Ints order = {0};
  for (Index axis = 0; axis < rank; ++axis) {
    padding[axis + 1] = taps[axis] * op.window.strides[axis] - weights.dim(axis + 1).value();
    split.insert(split.end(), {taps[axis], op.window.strides[axis]});
    merged.emplace_back(taps[axis]);
    reversed.starts.emplace_back(taps[axis] - 1);
    reversed.steps.push_back(-1);
    order.push_back(3 + 2 * axis);
  }
  split.push_back(weights.dim(-1));
  merged.push_back(weights.dim(-1));
  reversed.starts.emplace_back(0);
  reversed.steps.push_back(1);
  reversed.sizes = merged;
  order.push_back(1);
  for (Index axis = 0; axis <= rank; ++axis) order.push_back(2 + 2 * axis);

  weights = apply(op::Pad{PadMode::kConstant, Shape(rank + 2), padding}, {weights, scalar(b, weights.dtype(), 0)});
  weights = apply(op::Transpose{order}, {apply(op::Reshape{split}, {weights})});
  return apply(reversed, {apply(op::Reshape{merged}, {weights})});
}

/// Output positions that are a stride apart use the same taps. So one Conv computes every phase of the stride as
/// channels of its own, which are then interleaved.
Value convolve_by_phases(Builder& b, const Node& old, const std::vector<Value>& operands) {
  const op::ConvTranspose& op = *old.op.as<op::ConvTranspose>();
  const Value x = operands[0], result = old.output();
  const int rank = x.rank() - 2;
  op::Conv conv = {.window = Window::plain(rank), .groups = op.groups};
  conv.window.dilations = op.window.dilations;
  op::Slice crop = {Shape(rank + 2), result.shape(), Ints(rank + 2, 1)};
  Ints taps;
  for (int axis = 0; axis < rank; ++axis) {
    const Index stride = op.window.strides[axis];
    const Dim& begin = op.window.pads_begin[axis];
    taps.push_back(ceil_div(operands[1].dim(axis + 1).value(), stride));
    const Dim reach = (taps.back() - 1) * op.window.dilations[axis], skipped = min(floor_div(begin, stride), reach);
    conv.window.pads_begin[axis] = reach - skipped;
    conv.window.pads_end[axis] = max(ceil_div(begin + result.dim(axis + 1), Dim(stride)) - x.dim(axis + 1), 0);
    crop.starts[axis + 1] = begin - skipped * stride;
  }
  Value y = b.add(conv, {x, phase_filters(b, operands[1], op, taps)});

  Shape split(y.shape().begin(), y.shape().end() - 1), interleaved = y.shape();
  split.emplace_back(op.groups);
  Ints order = {0};
  for (int axis = 0; axis < rank; ++axis) {
    split.emplace_back(op.window.strides[axis]);
    interleaved[axis + 1] = y.dim(axis + 1) * op.window.strides[axis];
    order.insert(order.end(), {1 + axis, rank + 2 + axis});
  }
  split.emplace_back(result.dim(-1).value() / op.groups);
  interleaved.back() = result.dim(-1);
  order.insert(order.end(), {rank + 1, 2 * rank + 2});
  y = transpose(b, reshape(b, y, split), order);

  // An epilogue that does not depend on the position rides on the interleaving copy.
  const bool is_early = op.groups == 1 && std::all_of(operands.begin() + 2, operands.end(), [](Value operand) {
                          return operand.rank() == 0 || product(operand.shape()) == operand.dim(-1);
                        });
  if (is_early) y = apply_epilogue(b, old, y, operands);
  y = b.add(crop, {reshape(b, y, interleaved)});
  return is_early ? y : apply_epilogue(b, old, y, operands);
}

bool has_phases(const op::ConvTranspose& op, Value weights) {
  for (std::size_t axis = 0; axis < op.window.strides.size(); ++axis) {
    if (op.window.strides[axis] != 1 && op.window.dilations[axis] != 1) return false;
  }
  return is_static(weights.shape()) && product(weights.shape()) != 0;
}

Simplifier simplifier_for(const Node& node) {
  if (node.inputs.empty()) return nullptr;
  const Value x = node.inputs[0];
  if (const auto* op = node.op.as<op::ConvTranspose>())
    return has_phases(*op, node.inputs[1]) ? convolve_by_phases : nullptr;
  if (is_product(node.op)) return has_quick_epilogue(node) || is_half(x.dtype()) ? nullptr : detach_epilogue;
  if (x.dtype() != DType::kFloat32) return nullptr;
  if (node.op.is<op::Norm>() && !is_row_norm(node)) return spell_out_norm;
  if (node.op.is<op::Softmax>() && !is_row_softmax(node)) return spell_out_softmax;
  const auto* reduce = node.op.as<op::Reduce>();
  return reduce != nullptr && !reduce->axes.empty() && !is_one_run(reduce->axes) ? split_reduce : nullptr;
}

}  // namespace

bool has_quick_epilogue(const Node& node) {
  const Program& epilogue = *epilogue_of(node.op);
  std::vector<DType> inputs = {accumulator_type(node.inputs[0].dtype())};
  for (std::size_t i = 2; i < node.inputs.size(); ++i) inputs.push_back(node.inputs[i].dtype());
  if (epilogue.empty()) return true;
  return translate(portable_routines, epilogue, inputs, node.output().dtype()).has_value();
}

std::optional<Graph> simplify_for_kernels(const Graph& graph) {
  if (std::none_of(graph.nodes().begin(), graph.nodes().end(),
                   [](const Node* node) { return simplifier_for(*node); })) {
    return std::nullopt;
  }
  return rewrite(graph, reference::evaluate, [](Rewriter& rewriter, const Node& old) -> std::vector<Value> {
    const Simplifier simplify = simplifier_for(old);
    if (simplify == nullptr) return {};
    return {simplify(rewriter.builder(), old, rewriter.operands(old))};
  });
}

}  // namespace kiln::cpu
