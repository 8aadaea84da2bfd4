#include <algorithm>
#include <set>

#include "passes/fused_program.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// The longest run of free element-wise nodes after `product` from which only the last result is read elsewhere.
std::vector<const Node*> epilogue_nodes(const Graph& graph, const Node& product, const std::vector<bool>& taken) {
  std::vector<const Node*> nodes;
  std::set<std::size_t> waiting;
  std::size_t closed = 0, operands = product.inputs.size() - 1;
  for (Value value = product.output(); !graph.is_output(value) && nodes.size() < kMaxFusedNodes;) {
    for (const Node* user : graph.users(value)) waiting.insert(user->position);
    if (waiting.empty()) break;
    const Node& next = *graph.nodes()[*waiting.begin()];
    waiting.erase(waiting.begin());
    if (taken[next.position] || !is_elementwise(next.op) || next.output().shape() != value.shape()) break;
    operands += added_operands(next);
    // The operands of a widening op that is already in the epilogue were counted with it.
    if (is_widening(value.node()) && !nodes.empty() && std::count(next.inputs.begin(), next.inputs.end(), value) > 0) {
      operands -= value.node().inputs.size() - 1;
    }
    if (operands > kMaxFusedOperands) break;
    nodes.push_back(&next);
    value = next.output();
    const auto users = graph.users(value);
    const bool repeated = is_widening(next) && std::any_of(users.begin(), users.end(),
                                                           [](const Node* user) { return is_elementwise(user->op); });
    if (waiting.empty() && !repeated) closed = nodes.size();
  }
  nodes.resize(closed);
  return nodes;
}

}  // namespace

Graph fuse_epilogues(const Graph& graph, const PassContext& context) {
  // Later products choose first: of the two that a residual Add joins, the earlier one's result is then in memory.
  std::vector<bool> taken(graph.nodes().size());
  std::vector<std::vector<const Node*>> ending_at(graph.nodes().size());
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    if (!is_product((*it)->op)) continue;
    std::vector<const Node*> nodes = epilogue_nodes(graph, **it, taken);
    if (nodes.empty()) continue;
    for (const Node* node : nodes) taken[node->position] = true;
    nodes.insert(nodes.begin(), *it);
    ending_at[nodes.back()->position] = nodes;
  }
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    const std::vector<const Node*>& nodes = ending_at[node.position];
    if (nodes.empty()) return {};
    const Node& head = *nodes[0];
    rewriter.builder().set_sources(head.sources);
    FusedProgram fused(rewriter);
    fused.start_with_product(head);
    for (std::size_t i = 1; i < nodes.size(); ++i) fused.append(*nodes[i]);
    std::vector<Value> operands = {rewriter[head.inputs[0]], rewriter[head.inputs[1]]};
    operands.insert(operands.end(), fused.operands().begin(), fused.operands().end());
    return {rewriter.builder().add(with_epilogue(head.op, std::move(fused).finish(node.output())), operands)};
  });
}

}  // namespace kiln
