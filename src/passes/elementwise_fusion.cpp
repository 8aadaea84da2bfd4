#include <algorithm>

#include "passes/fused_program.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

struct ElementwiseGroup {
  std::vector<const Node*> nodes;  ///< The one that gives the result first.
  std::size_t operands = 1;
};

/// The group that holds every reader of `node`, if it can take the node too.
ElementwiseGroup* group_to_join(const Graph& graph, const Node& node, const std::vector<ElementwiseGroup*>& group_of) {
  const auto users = graph.users(node.output());
  if (users.empty() || graph.is_output(node.output())) return nullptr;
  ElementwiseGroup* group = group_of[users[0]->position];
  const auto inside = [&](const Node* user) { return group_of[user->position] == group; };
  if (!group || !std::all_of(users.begin(), users.end(), inside)) return nullptr;
  // Work on a smaller tensor would be repeated for every element that it broadcasts to.
  if (group->nodes[0]->output().shape() != node.output().shape()) return nullptr;
  const bool fits = group->nodes.size() < kMaxFusedNodes && group->operands + added_operands(node) <= kMaxFusedOperands;
  return fits ? group : nullptr;
}

}  // namespace

Graph fuse_elementwise(const Graph& graph, const PassContext& context) {
  std::vector<ElementwiseGroup> ending_at(graph.nodes().size());
  std::vector<ElementwiseGroup*> group_of(graph.nodes().size());
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    const Node& node = **it;
    if (!is_elementwise(node.op)) continue;
    ElementwiseGroup* group = group_to_join(graph, node, group_of);
    if (!group) group = &ending_at[node.position];
    group->nodes.push_back(&node);
    group->operands += added_operands(node);
    // Its readers repeat a widening op, so they need its operand in memory.
    if (group->nodes.size() > 1 || !is_widening(node)) group_of[node.position] = group;
  }
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    const std::vector<const Node*>& nodes = ending_at[node.position].nodes;
    if (nodes.empty()) return {};
    const auto gains = [&](Value input) {
      return is_widening(input.node()) || (node.op.is<op::Binary>() && input.scalar());
    };
    if (nodes.size() == 1 && std::none_of(node.inputs.begin(), node.inputs.end(), gains)) return {};
    Builder& b = rewriter.builder();
    b.set_sources({});
    FusedProgram fused(rewriter);
    for (auto it = nodes.rbegin(); it != nodes.rend(); ++it) fused.append(**it);
    const std::vector<Value> operands = fused.operands();
    // An immediate of a higher rank may have added axes of size 1.
    return {reshape(b, b.add(op::Map{std::move(fused).finish(node.output())}, operands), node.output().shape())};
  });
}

}  // namespace kiln
