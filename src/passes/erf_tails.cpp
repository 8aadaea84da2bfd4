// 1 - Erf(x), which is how every format but TensorFlow's spells erfc, is 0 in float32 from x = 4 on.
#include <numbers>

#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

constexpr double kStartOfTail = 2;
constexpr int kFractionTerms = 14;

/// By Laplace's continued fraction.
Value erfc_in_tail(Builder& b, Value x) {
  Value denominator = x;
  for (int term = kFractionTerms; term > 0; --term) denominator = add(b, x, divide(b, term / 2.0, denominator));
  const Value gaussian = unary(b, UnaryFn::kExp, unary(b, UnaryFn::kNeg, mul(b, x, x)));
  return divide(b, mul(b, gaussian, std::numbers::inv_sqrtpi), denominator);
}

}  // namespace

Graph keep_erf_tails(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (!node.op.is<op::Binary>() || !is(node.output(), BinaryFn::kSub)) return {};
    const Value erf = node.inputs[1];
    if (node.inputs[0].scalar() != 1 || !is(erf, UnaryFn::kErf) || erf.dtype() != DType::kFloat32) return {};
    Builder& b = rewriter.builder();
    const Value x = rewriter[erf.input(0)], body = b.add(node.op, rewriter.operands(node));
    return {where(b, less_than(b, kStartOfTail, x), erfc_in_tail(b, maximum(b, x, kStartOfTail)), body)};
  });
}

}  // namespace kiln
