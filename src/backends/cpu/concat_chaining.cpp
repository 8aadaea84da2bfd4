// In a DenseNet each Concat repeats the parts of the one before. Chained, they all come to share the last one's buffer.
#include <algorithm>

#include "backends/cpu/prepare.hpp"
#include "backends/reference/reference.hpp"
#include "ir/rewrite.hpp"

namespace kiln::cpu {
namespace {

/// An earlier Concat of all this one's parts but the last, or null.
const Node* concat_of_leading_parts(const Graph& graph, const Node& node) {
  const auto* concat = node.op.as<op::Concat>();
  if (concat == nullptr || node.inputs.size() < 3) return nullptr;
  const std::span<const Value> leading = std::span(node.inputs).first(node.inputs.size() - 1);
  for (const Node* other : graph.users(leading.back())) {
    if (other->op.is<op::Concat>() && other->op.as<op::Concat>()->axis == concat->axis &&
        other->position < node.position && std::ranges::equal(other->inputs, leading)) {
      return other;
    }
  }
  return nullptr;
}

}  // namespace

std::optional<Graph> chain_concats(const Graph& graph) {
  const auto earlier = [&](const Node* node) { return concat_of_leading_parts(graph, *node); };
  if (std::ranges::none_of(graph.nodes(), earlier)) return std::nullopt;
  return rewrite(graph, reference::evaluate, [&](Rewriter& rewriter, const Node& node) -> std::vector<Value> {
    const Node* leading = earlier(&node);
    if (leading == nullptr) return {};
    return {rewriter.builder().add(node.op, {rewriter[leading->output()], rewriter[node.inputs.back()]})};
  });
}

}  // namespace kiln::cpu
