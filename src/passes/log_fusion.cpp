// Log(Softmax(x)) and Log(Sigmoid(x)) as one op each. A probability underflows long before its logarithm does.
#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// Whether each element of the result is one of the first operand's.
bool picks_elements(const Node& node) {
  const Op& op = node.op;
  return is_view(op) || op.is<op::Gather>() || op.is<op::GatherElements>() || op.is<op::GatherND>() ||
         (op.is<op::Cast>() && is_float(node.inputs[0].dtype()));
}

Value log_of(Rewriter& rewriter, Value probabilities) {
  Builder& b = rewriter.builder();
  const Node& node = probabilities.node();
  if (picks_elements(node)) {
    std::vector<Value> operands = rewriter.operands(node);
    operands[0] = log_of(rewriter, node.inputs[0]);
    return operands[0] ? b.add(node.op, operands) : Value();
  }
  // A mixture's weight, or a mean's count.
  const bool divides = is(probabilities, BinaryFn::kDiv);
  for (std::size_t side = divides ? 1 : 0; side < 2 && (divides || is(probabilities, BinaryFn::kMul)); ++side) {
    if (!node.inputs[side].constant()) continue;
    const Value rest = log_of(rewriter, node.inputs[1 - side]);
    if (!rest) return {};
    const Value term = add_or_fold(b, op::Unary{UnaryFn::kLog}, {rewriter[node.inputs[side]]});
    return divides ? sub(b, rest, term) : add(b, rest, term);
  }
  // A softmax that is spelled out without its maximum.
  if (divides && is(node.inputs[0], UnaryFn::kExp) && node.inputs[1].as<op::Reduce>() &&
      node.inputs[1].input(0) == node.inputs[0]) {
    return sub(b, rewriter[node.inputs[0].input(0)], unary(b, UnaryFn::kLog, rewriter[node.inputs[1]]));
  }
  const auto* softmax = node.op.as<op::Softmax>();
  if ((!softmax || softmax->log) && !is(probabilities, UnaryFn::kSigmoid)) return {};
  rewriter.absorb(node);
  const Value x = rewriter[node.inputs[0]];
  if (softmax) return b.add(op::Softmax{softmax->axis, true}, {x});
  return unary(b, UnaryFn::kNeg, unary(b, UnaryFn::kSoftplus, unary(b, UnaryFn::kNeg, x)));
}

}  // namespace

Graph fuse_logarithms(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (!node.op.is<op::Unary>() || !is(node.output(), UnaryFn::kLog)) return {};
    return replace_with(log_of(rewriter, node.inputs[0]));
  });
}

}  // namespace kiln
