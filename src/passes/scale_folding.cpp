// A product, and any per-channel scales and shifts after it, become one product and one Add.
#include <cmath>

#include "passes/channel_affine.hpp"
#include "passes/rules.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

struct ScaleChain {
  const Node* product = nullptr;
  std::vector<const Node*> steps;
};

Value fold_chain(Rewriter& rewriter, const ScaleChain& chain) {
  Builder& b = rewriter.builder();
  const Node& head = *chain.product;
  const DType stored = head.output().dtype();
  auto [scale, shift] = fold_affine(b, head.output(), chain.steps);
  Value weights = rewriter[head.inputs[1]];
  if (scale) {
    Shape along(weights.shape().size(), 1);
    along[output_axis(head)] = scale.dim(0);
    weights = fold_binary(b, BinaryFn::kMul, fold_cast(b, weights, scale.dtype()), fold_reshape(b, scale, along));
    weights = fold_cast(b, weights, stored);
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
    const std::vector<const Node*> steps = affine_steps(graph, node->output());
    if (steps.empty() || (steps.size() == 1 && is(steps[0]->output(), BinaryFn::kAdd))) continue;
    ending_at[steps.back()->position] = {node, steps};
  }
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) {
    const ScaleChain& chain = ending_at[node.position];
    return replace_with(chain.product ? fold_chain(rewriter, chain) : Value{});
  });
}

}  // namespace kiln
