// In a DenseNet each Concat repeats the parts of the one before. Chained, they all come to share the last one's buffer.
#include "backends/concat_chaining.hpp"

#include <algorithm>
#include <unordered_map>

#include "backends/reference/reference.hpp"
#include "ir/rewrite.hpp"

namespace kiln {
namespace {

Objection objection_to_chaining(const Node& earlier, const Node& node) {
  if (earlier.op.as<op::Concat>()->axis != node.op.as<op::Concat>()->axis) return "it joins along another axis";
  const bool leads = std::ranges::equal(earlier.inputs, std::span(node.inputs).first(node.inputs.size() - 1));
  return leads ? "" : "it does not join exactly the parts before the last";
}

/// An earlier Concat of all this one's parts but the last, or null.
const Node* concat_of_leading_parts(const Graph& graph, const Node& node, const Reporter& reporter,
                                    const std::function<Objection(const Node&)>& objection) {
  if (!node.op.is<op::Concat>() || node.inputs.size() < 3) return nullptr;
  for (const Node* other : graph.users(node.inputs.end()[-2])) {
    if (!other->op.is<op::Concat>() || other->position >= node.position) continue;
    Objection why = objection_to_chaining(*other, node);
    for (const Node* concat : {other, &node}) {
      if (why.empty() && objection) why = objection(*concat);
    }
    if (why.empty()) return other;
    report_decline(reporter, DevicePass::kConcatChaining, *other, node, why);
  }
  return nullptr;
}

}  // namespace

std::optional<Graph> chain_concats(const Graph& graph, const Reporter& reporter,
                                   const std::function<Objection(const Node&)>& objection) {
  std::unordered_map<const Node*, const Node*> earlier;
  for (const Node* node : graph.nodes()) {
    if (const Node* leading = concat_of_leading_parts(graph, *node, reporter, objection)) earlier[node] = leading;
  }
  if (earlier.empty()) return std::nullopt;
  return rewrite(graph, reference::evaluate, [&](Rewriter& rewriter, const Node& node) -> std::vector<Value> {
    if (!earlier.contains(&node)) return {};
    const Node* leading = earlier.at(&node);
    return {rewriter.builder().add(node.op, {rewriter[leading->output()], rewriter[node.inputs.back()]})};
  });
}

}  // namespace kiln
