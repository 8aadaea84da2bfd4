#include "precision/selections.hpp"

#include <algorithm>

#include "ir/rewrite.hpp"
#include "precision/layer_rules.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

bool selects(const Op& op) {
  return op.is<op::NonMaxSuppression>() || op.is<op::SelectBoxes>() || op.is<op::NonZero>();
}

}  // namespace

std::vector<bool> follows_selection(const Graph& graph) {
  // What is selected from an input or from sizes alone is the same at every precision.
  std::vector<bool> follows(graph.nodes().size()), is_rounded = follows;
  for (const Node* node : graph.nodes()) {
    const auto reads = [&](const std::vector<bool>& marked) {
      return std::ranges::any_of(node->inputs, [&](Value operand) -> bool { return marked[operand.node().position]; });
    };
    is_rounded[node->position] = is_product(node->op) || reads(is_rounded);
    follows[node->position] = (selects(node->op) && is_rounded[node->position]) || reads(follows);
  }
  return follows;
}

Graph with_selection_operands(const Graph& graph, Evaluator evaluator) {
  const std::vector<bool> follows = follows_selection(graph);
  return with_outputs(graph, evaluator, [&](Rewriter& rewriter) {
    rewriter.keep_outputs(graph.outputs().size());
    for (const Node* node : graph.nodes()) {
      for (std::size_t i = 0; selects(node->op) && follows[node->position] && i < node->inputs.size(); ++i) {
        const Value operand = node->inputs[i];
        if (operand.constant() || follows[operand.node().position]) continue;
        rewriter.builder().output(format("operand {} of {}", i, layer_name(*node)), rewriter[operand]);
      }
    }
  });
}

}  // namespace kiln
