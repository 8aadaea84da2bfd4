#include "backends/cpu/byte_functions.hpp"
#include "backends/cpu/microcode.hpp"
#include "backends/cpu/phases.hpp"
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

Value convolve_by_phases(Builder& b, const Node& old, const std::vector<Value>& operands) {
  // An epilogue that does not depend on the position rides on the copy that interleaves the phases.
  const auto is_by_channel = [](Value operand) {
    return operand.rank() == 0 || product(operand.shape()) == operand.dim(-1);
  };
  const bool is_early =
      old.op.as<op::ConvTranspose>()->groups == 1 && std::all_of(operands.begin() + 2, operands.end(), is_by_channel);
  const Phases phases(old);
  Value y = phases.convolve(b, operands[0], operands[1]);
  if (is_early) y = apply_epilogue(b, old, y, operands);
  y = phases.interleave(b, y);
  return is_early ? y : apply_epilogue(b, old, y, operands);
}

Simplifier simplifier_for(const Node& node) {
  if (node.inputs.empty()) return nullptr;
  const Value x = node.inputs[0];
  if (node.op.is<op::ConvTranspose>()) return Phases::suit(node) ? convolve_by_phases : nullptr;
  if (is_product(node.op)) {
    if (is_half(x.dtype())) return nullptr;
    if (!has_quick_epilogue(node)) return detach_epilogue;
    return ends_in_byte_function(node) ? detach_byte_function : nullptr;
  }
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
