#include "ir/rewrite.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln {

Rewriter::Rewriter(const Graph& old, Evaluator evaluator)
    : old_(&old), builder_(evaluator), mapped_(old.value_count()) {}

std::vector<Value> Rewriter::operands(const Node& old) const {
  std::vector<Value> values;
  for (const Value operand : old.inputs) values.push_back((*this)[operand]);
  return values;
}

Graph Rewriter::run(const Rule& rule, const std::vector<const Node*>& order, const AddOutputs& add_outputs) && {
  builder_.inherit(*old_);
  for (const Port& port : old_->inputs())
    mapped_[port.value.id()] = builder_.input(port.name, port.value.type(), port.format);

  std::vector<Value> dead_before;  // Dropping these is the job of one named pass.
  for (const Node* node : order) {
    builder_.set_sources(node->sources);
    const std::vector<Value> results = with_context([&] { return node->describe(); },
                                                    [&] {
                                                      std::vector<Value> made = rule(*this, *node);
                                                      if (!made.empty()) return made;
                                                      if (node->op.is<op::Input>())
                                                        return std::vector{(*this)[node->output()]};
                                                      builder_.set_sources(node->sources);
                                                      return builder_.add_multi(node->op, operands(*node));
                                                    });
    if (results.size() != node->results.size())
      fail("a rewrite of {} changed the number of its results", node->describe());
    bool used = false;
    for (const Value old : node->outputs()) {
      const Value made = mapped_[old.id()] = results[static_cast<std::size_t>(old.index())];
      builder_.name(made, old.name());
      used |= old_->is_output(old) || !old_->users(old).empty();
    }
    if (!used) dead_before.insert(dead_before.end(), results.begin(), results.end());
  }
  add_outputs ? add_outputs(*this) : keep_outputs(old_->outputs().size());
  return std::move(builder_).finish_pruned(dead_before);
}

void Rewriter::keep_outputs(std::size_t count) {
  for (const Port& port : std::span(old_->outputs()).first(count)) {
    builder_.output(port.name, (*this)[port.value], port.format);
  }
}

Graph rewrite(const Graph& graph, Evaluator evaluator, const Rewriter::Rule& rule,
              const Rewriter::AddOutputs& add_outputs) {
  return Rewriter(graph, evaluator).run(rule, graph.nodes(), add_outputs);
}

Graph with_outputs(const Graph& graph, Evaluator evaluator, const Rewriter::AddOutputs& add_outputs) {
  return rewrite(graph, evaluator, [](Rewriter&, const Node&) { return std::vector<Value>(); }, add_outputs);
}

std::vector<Value> copy_nodes(Builder& builder, const Graph& graph, std::span<const Value> inputs) {
  std::vector<Value> copies(graph.value_count());
  for (std::size_t i = 0; i < inputs.size(); ++i) copies[graph.inputs()[i].value.id()] = inputs[i];
  for (const Node* node : graph.nodes()) {
    if (node->op.is<op::Input>()) continue;
    std::vector<Value> operands;
    for (const Value operand : node->inputs) operands.push_back(copies[operand.id()]);
    builder.set_sources(node->sources);
    const std::vector<Value> results = builder.add_multi(node->op, operands);
    for (const Value old : node->outputs()) builder.name(copies[old.id()] = results[old.index()], old.name());
  }
  std::vector<Value> outputs;
  for (const Port& port : graph.outputs()) outputs.push_back(copies[port.value.id()]);
  return outputs;
}

Graph transform_with_subgraphs(const Graph& graph, Evaluator evaluator,
                               const std::function<Graph(const Graph&)>& transform) {
  const auto has_subgraphs = [](const Node* node) { return !subgraphs_of(node->op).empty(); };
  if (std::none_of(graph.nodes().begin(), graph.nodes().end(), has_subgraphs)) return transform(graph);
  return transform(rewrite(graph, evaluator, [&](Rewriter& rewriter, const Node& node) -> std::vector<Value> {
    auto subgraphs = subgraphs_of(node.op);
    if (subgraphs.empty()) return {};
    for (auto& subgraph : subgraphs) {
      subgraph = std::make_shared<const Graph>(transform_with_subgraphs(*subgraph, evaluator, transform));
      rewriter.builder().inherit({}, subgraph->pinned_params());
    }
    return rewriter.builder().add_multi(with_subgraphs(node.op, subgraphs), rewriter.operands(node));
  }));
}

}  // namespace kiln
