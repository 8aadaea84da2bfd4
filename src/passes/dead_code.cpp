#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {

Graph eliminate_dead_code(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter&, const Node&) { return Replacement{}; });
}

}  // namespace kiln
