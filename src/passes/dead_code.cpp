#include "passes/rules.hpp"

namespace kiln {

// `rewrite` keeps what was dead before it, so that this pass can be disabled like any other.
Graph eliminate_dead_code(const Graph& graph, const PassContext& context) {
  Builder b(context.evaluator);
  b.inherit(graph);
  std::vector<Value> mapped(graph.value_count());
  for (const Port& port : graph.inputs()) mapped[port.value.id()] = b.input(port.name, port.value.type(), port.format);
  for (const Node* node : graph.nodes()) {
    if (node->op.is<op::Input>()) continue;
    std::vector<Value> operands;
    for (const Value operand : node->inputs) operands.push_back(mapped[operand.id()]);
    b.set_sources(node->sources);
    const std::vector<Value> results = b.add_multi(node->op, operands);
    for (const Value old : node->outputs()) b.name(mapped[old.id()] = results[old.index()], old.name());
  }
  for (const Port& port : graph.outputs()) b.output(port.name, mapped[port.value.id()], port.format);
  return std::move(b).finish_pruned();
}

}  // namespace kiln
