// Finds e / sum(e) and s - log(sum(e)), where e = exp(s) and s = x - max(x), over one axis.
#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

bool reduces_one_axis(Value value, ReduceFn fn, Value operand) {
  const auto* reduce = value.as<op::Reduce>();
  return reduce && reduce->fn == fn && reduce->axes.size() == 1 && value.input(0) == operand;
}

Value as_softmax(Rewriter& rewriter, Value result) {
  const bool log = is(result, BinaryFn::kSub) && is(result.input(1), UnaryFn::kLog);
  if (!log && !is(result, BinaryFn::kDiv)) return {};
  const Value total = log ? result.input(1).input(0) : result.input(1);
  if (!total.as<op::Reduce>()) return {};
  const Value powers = total.input(0);
  if (!reduces_one_axis(total, ReduceFn::kSum, powers) || !is(powers, UnaryFn::kExp)) return {};
  const Value shifted = powers.input(0);
  if (result.input(0) != (log ? shifted : powers) || !is(shifted, BinaryFn::kSub)) return {};
  const Value x = shifted.input(0), peak = shifted.input(1);
  const Ints& axes = total.as<op::Reduce>()->axes;
  if (!reduces_one_axis(peak, ReduceFn::kMax, x) || peak.as<op::Reduce>()->axes != axes) return {};
  for (const Value part : {peak, shifted, powers, total, result.input(1)}) rewriter.absorb(part.node());
  return rewriter.builder().add(op::Softmax{static_cast<int>(axes[0]), log}, {rewriter[x]});
}

}  // namespace

Graph recognize_softmax(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (!node.op.is<op::Binary>() || !is_float(node.output().dtype())) return {};
    return replace_with(as_softmax(rewriter, node.output()));
  });
}

}  // namespace kiln
