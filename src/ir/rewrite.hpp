// The one way to change a graph: copy it through a Builder, replacing some nodes on the way.
#pragma once

#include <functional>
#include <initializer_list>
#include <vector>

#include "ir/builder.hpp"

namespace kiln {

/// What a rule sees. It matches on the old graph, whose users are known, and builds in the new one.
class Rewriter {
 public:
  Rewriter(const Graph& old, Evaluator evaluator);

  const Graph& graph() const { return *old_; }
  Builder& builder() { return builder_; }
  /// The new value that stands for an old one, from a node before the current one.
  Value operator[](Value old) const { return mapped_[old.id()]; }
  std::vector<Value> operands(const Node& old) const;
  /// Says that what is built next also does the work of `old`, whose source nodes it then lists.
  void absorb(const Node& old) { builder_.add_sources(old.sources); }

  using Rule = std::function<std::vector<Value>(Rewriter& rewriter, const Node& old)>;
  using AddOutputs = std::function<void(Rewriter& rewriter)>;
  /// Visits the nodes in `order`, in which they must be able to run.
  Graph run(const Rule& rule, const std::vector<const Node*>& order, const AddOutputs& add_outputs = {}) &&;
  /// Gives the new graph the old one's first `count` outputs.
  void keep_outputs(std::size_t count);

 private:
  const Graph* old_;
  Builder builder_;
  std::vector<Value> mapped_;
};

/// Calls `rule` on each node in order. It returns the node's new results, or nothing to have it copied. A result keeps
/// its shape and name. Nodes that the rewrite leaves unused are dropped. Subgraphs are copied as they are.
/// `add_outputs`, if given, is called after the last node, and names the outputs in place of the old ones.
Graph rewrite(const Graph& graph, Evaluator evaluator, const Rewriter::Rule& rule,
              const Rewriter::AddOutputs& add_outputs = {});
/// The same nodes with other outputs.
Graph with_outputs(const Graph& graph, Evaluator evaluator, const Rewriter::AddOutputs& add_outputs);

/// Adds all of a graph's nodes to `builder`, with `inputs` in the place of its own, and gives the values of its
/// outputs.
std::vector<Value> copy_nodes(Builder& builder, const Graph& graph, std::span<const Value> inputs);

/// Applies `transform` to every subgraph, innermost first, and then to the graph.
Graph transform_with_subgraphs(const Graph& graph, Evaluator evaluator,
                               const std::function<Graph(const Graph&)>& transform);

}  // namespace kiln
