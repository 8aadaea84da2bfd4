#include <unordered_map>

#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {

Graph eliminate_common_subexpressions(const Graph& graph, const PassContext& context) {
  std::unordered_multimap<std::size_t, const Node*> seen;
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    // A custom op may have state or draw random numbers, and a subgraph may hold one.
    if (node.op.is<op::Input>() || node.op.is<op::Opaque>() || decides_sizes(node.op)) return {};
    if (!subgraphs_of(node.op).empty()) return {};
    const std::vector<Value> operands = rewriter.operands(node);
    std::size_t hash = node.op.hash();
    for (const Value operand : operands) hash = hash * 1000003 + operand.id();
    for (auto [entry, end] = seen.equal_range(hash); entry != end; ++entry) {
      const Node& earlier = *entry->second;
      if (earlier.op != node.op || rewriter.operands(earlier) != operands) continue;
      Replacement results;
      for (const Value result : earlier.outputs()) results.push_back(rewriter[result]);
      return results;
    }
    seen.emplace(hash, &node);
    return {};
  });
}

}  // namespace kiln
