// A product, and any per-channel scales and shifts after it, become one product and one Add.
#include <algorithm>
#include <cmath>

#include "passes/match.hpp"
#include "passes/rules.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// The constant of a node that scales or shifts `x` channel by channel; else none.
Value channel_constant(const Node& node, Value x) {
  if (!node.op.is<op::Binary>()) return {};
  const BinaryFn fn = node.op.as<op::Binary>()->fn;
  const bool commutes = fn == BinaryFn::kAdd || fn == BinaryFn::kMul;
  if (!commutes && ((fn != BinaryFn::kSub && fn != BinaryFn::kDiv) || node.inputs[0] != x)) return {};
  const Value other = node.inputs[node.inputs[0] == x ? 1 : 0];
  return other.constant() && is_per_channel(other, x) ? other : Value{};
}

struct ScaleChain {
  const Node* product = nullptr;
  std::vector<const Node*> steps;
};

Value fold_chain(Rewriter& rewriter, const ScaleChain& chain) {
  Builder& b = rewriter.builder();
  const Node& head = *chain.product;
  const DType stored = head.output().dtype(), wide = compute_type(stored);
  const auto apply = [&](BinaryFn fn, Value p, Value q) { return b.fold(op::Binary{fn}, {p, q})[0]; };
  Value scale, shift, x = head.output();
  for (const Node* step : chain.steps) {
    const Value old = channel_constant(*step, x);
    const Value c = fold_cast(b, fold_reshape(b, rewriter[old], {product(old.shape())}), wide);
    const BinaryFn fn = step->op.as<op::Binary>()->fn;
    if (fn == BinaryFn::kMul || fn == BinaryFn::kDiv) {
      scale = apply(fn, scale ? scale : scalar(b, wide, 1), c);
      if (shift) shift = apply(fn, shift, c);
    } else {
      shift = apply(fn, shift ? shift : scalar(b, wide, 0), c);
    }
    x = step->output();
  }
  Value weights = rewriter[head.inputs[1]];
  if (scale) {
    Shape along(weights.shape().size(), 1);
    along[output_axis(head)] = scale.dim(0);
    weights = fold_cast(b, apply(BinaryFn::kMul, fold_cast(b, weights, wide), fold_reshape(b, scale, along)), stored);
  }
  if (shift) shift = fold_cast(b, shift, stored);
  for (const Value folded : {is_half(stored) ? weights : scale, scale, shift}) {
    if (folded && !std::isfinite(largest_magnitude(*folded.constant(), false))) return {};
  }
  b.set_sources(head.sources);
  for (const Node* step : chain.steps) rewriter.absorb(*step);
  const Value sums = b.add(head.op, {rewriter[head.inputs[0]], weights});
  return shift ? add(b, sums, shift) : sums;
}

}  // namespace

Graph fold_scales(const Graph& graph, const PassContext& context) {
  std::vector<ScaleChain> ending_at(graph.nodes().size());
  for (const Node* node : graph.nodes()) {
    if (!is_bare_product(node->op) || !node->inputs[1].constant() || !is_float(node->output().dtype())) continue;
    ScaleChain chain{node, {}};
    Value x = node->output();
    for (const Node* user; (user = graph.only_user(x)) && channel_constant(*user, x); x = user->output()) {
      chain.steps.push_back(user);
    }
    const bool only_bias = chain.steps.size() == 1 && is(x, BinaryFn::kAdd);
    if (!chain.steps.empty() && !only_bias) ending_at[x.node().position] = chain;
  }
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) {
    const ScaleChain& chain = ending_at[node.position];
    return replace_with(chain.product ? fold_chain(rewriter, chain) : Value{});
  });
}

}  // namespace kiln
