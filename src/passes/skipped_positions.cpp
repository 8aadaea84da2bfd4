#include "passes/skipped_positions.hpp"

#include <algorithm>

#include "passes/match.hpp"

namespace kiln {
namespace {

/// The op of the source node of the value that says which positions are skipped. Engine files hold it.
constexpr std::string_view kSkippedOp = "SkippedPositions";

}  // namespace

Value padded_positions(Builder& b, Value mask) { return equal_to(b, cast(b, mask, DType::kFloat32), 0.0); }

Value skipped_positions(Builder& b, Value mask, Skipping skipping) {
  const auto marked = [&](BinaryFn fn, Value x, Value y) {
    b.set_sources({{"padding", std::string(kSkippedOp)}});
    const Value skipped = binary(b, fn, x, y);
    b.set_sources({});
    return skipped;
  };
  if (skipping == Skipping::kAnywhere) {
    const Value zero = scalar(b, DType::kFloat32, 0);
    return marked(BinaryFn::kEqual, cast(b, mask, DType::kFloat32), zero);
  }
  const Value is_padding = padded_positions(b, mask);
  const Value real = cast(b, unary(b, UnaryFn::kNot, is_padding), DType::kInt32);
  Value distances = cast(b, b.add(op::Iota{mask.dim(1)}), DType::kInt32);
  if (skipping == Skipping::kBeforeTokens) distances = sub(b, dim_scalar(b, mask.dim(1) - 1, DType::kInt32), distances);
  // The real tokens are together at that end if the farthest is as far as their number says. An empty row has none.
  const Value farthest = reduce(b, ReduceFn::kMax, mul(b, real, distances), {1}, true);
  const Value are_together = equal_to(b, add(b, farthest, 1.0), reduce(b, ReduceFn::kSum, real, {1}, true));
  return marked(BinaryFn::kAnd, is_padding, are_together);
}

std::vector<bool> masks_for_ranking(const Graph& graph, Value mask) {
  const auto keeps_places = [](const Op& op) { return is_elementwise(op) || is_view(op); };
  std::vector<bool> is_ranked(graph.nodes().size()), is_of_mask(is_ranked), masks(is_ranked);
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    const Op& op = (*it)->op;
    const auto* reduce = op.as<op::Reduce>();
    const bool ranks = op.is<op::Softmax>() || op.is<op::Pool>() || op.is<op::TopK>() || op.is<op::ArgReduce>() ||
                       (reduce && (reduce->fn == ReduceFn::kMax || reduce->fn == ReduceFn::kMin));
    if (!ranks && !(keeps_places(op) && is_ranked[(*it)->position])) continue;
    for (const Value input : (*it)->inputs) is_ranked[input.node().position] = true;
  }
  is_of_mask[mask.node().position] = true;
  for (const Node* node : graph.nodes()) {
    if (std::ranges::none_of(node->inputs, [&](Value input) -> bool { return is_of_mask[input.node().position]; }))
      continue;
    is_of_mask[node->position] = keeps_places(node->op);
    masks[node->position] = is_ranked[node->position];
  }
  return masks;
}

Graph keeping_all_tokens(const Graph& packed, Evaluator evaluator) {
  return rewrite(packed, evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (std::ranges::count(node.sources, kSkippedOp, &SourceNode::op) == 0) return {};
    return {full(rewriter.builder(), DType::kBool, node.output().shape(), 0)};
  });
}

}  // namespace kiln
