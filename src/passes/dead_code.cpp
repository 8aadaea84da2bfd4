#include "ir/rewrite.hpp"
#include "passes/rules.hpp"

namespace kiln {

// `rewrite` keeps what was dead before it, so that this pass can be disabled like any other.
Graph eliminate_dead_code(const Graph& graph, const PassContext& context) {
  Builder b(context.evaluator);
  b.inherit(graph);
  std::vector<Value> inputs;
  for (const Port& port : graph.inputs()) inputs.push_back(b.input(port.name, port.value.type(), port.format));
  const std::vector<Value> results = copy_nodes(b, graph, inputs);
  for (auto result = results.begin(); const Port& port : graph.outputs()) b.output(port.name, *result++, port.format);
  return std::move(b).finish_pruned();
}

}  // namespace kiln
