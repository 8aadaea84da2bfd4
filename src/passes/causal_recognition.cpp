// An Attention whose bias hides later keys becomes causal, which needs no square mask and half the work.
#include <cmath>

#include "passes/match.hpp"
#include "passes/positions.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// Whether `condition` is `wanted` exactly where key j <= query i + keys - queries.
bool marks_earlier_keys(Value condition, bool wanted, const Shape& scores) {
  for (; condition.as<op::Expand>() || is(condition, UnaryFn::kNot); condition = condition.input(0)) {
    wanted ^= is(condition, UnaryFn::kNot);
  }
  if (!is(condition, BinaryFn::kLess) && !is(condition, BinaryFn::kLessEqual)) return false;
  const auto low = as_positions(condition.input(wanted ? 0 : 1), scores);
  const auto high = as_positions(condition.input(wanted ? 1 : 0), scores);
  if (!low || !high) return false;
  const Shape slope = {0, 0, 1, -1};
  for (std::size_t axis = 0; axis < slope.size(); ++axis) {
    if (scores[axis] != 1 && high->strides[axis] - low->strides[axis] != slope[axis]) return false;
  }
  const bool strict = is(condition, BinaryFn::kLess) == wanted;
  return high->offset - low->offset - (strict ? 1 : 0) == scores[3] - scores[2];
}

/// The new value for a conjunction, or unless `wanted` a disjunction, less its term that marks earlier keys; or none.
Value other_terms(Rewriter& rewriter, Value condition, bool wanted, const Shape& scores, int depth) {
  const BinaryFn join = wanted ? BinaryFn::kAnd : BinaryFn::kOr;
  for (const auto& [term, rest] : either_order(condition, join)) {
    if (marks_earlier_keys(term, wanted, scores)) return rewriter[rest];
    const Value inner = depth > 0 ? other_terms(rewriter, term, wanted, scores, depth - 1) : Value();
    if (inner) return binary(rewriter.builder(), join, inner, rewriter[rest]);
  }
  return {};
}

Value as_causal(Rewriter& rewriter, const Node& node) {
  const Value q = node.inputs[0], bias = node.inputs[3];
  if (!bias.as<op::Where>()) return {};
  const Shape scores = {q.dim(0), q.dim(2), q.dim(1), node.inputs[1].dim(1)};
  Builder& b = rewriter.builder();
  for (const bool keeps_where_true : {true, false}) {
    Facts facts;
    const Value kept = bias.input(keeps_where_true ? 1 : 2), fill = bias.input(keeps_where_true ? 2 : 1);
    const double filling = facts.number(fill).value_or(0);
    const bool plain = facts.equals(kept, 0);
    std::vector<Value> operands = rewriter.operands(node);
    bool found = false;
    // A finite fill is no different as long as each query keeps a key.
    if (filling == -HUGE_VAL || (plain && filling <= -1e30 && provably_less_equal(scores[2], scores[3]))) {
      found = marks_earlier_keys(bias.input(0), keeps_where_true, scores);
      operands[3] = rewriter[kept];
      if (found && plain) operands.pop_back();
    }
    if (!found && filling == -HUGE_VAL) {
      const Value rest = other_terms(rewriter, bias.input(0), keeps_where_true, scores, 3);
      if (rest) operands[3] = where(b, rest, rewriter[bias.input(1)], rewriter[bias.input(2)]);
      found = static_cast<bool>(rest);
    }
    if (!found) continue;
    facts.pin(rewriter);
    op::Attention attention = *node.op.as<op::Attention>();
    attention.causal = true;
    return b.add(attention, operands);
  }
  return {};
}

}  // namespace

Graph recognize_causal_masks(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) {
    return replace_with(node.op.is<op::Attention>() && node.inputs.size() == 4 ? as_causal(rewriter, node) : Value{});
  });
}

}  // namespace kiln
