// What later ops make of each float value, found from the outputs back.
#pragma once

#include <vector>

#include "ir/graph.hpp"

namespace kiln {

struct Demand {
  /// It becomes an index or a coordinate.
  bool index = false;
  /// It becomes an angle, or is squared under a Log, so that its rounding error is magnified. The number is 1 more than
  /// the products that the demand may still pass through.
  int magnified = 0;
  /// A Log or a Div brings it back into range: directly, or by way of products.
  enum Rescaling { kNotRescaled, kAfterProduct, kDirectly } rescaled = kNotRescaled;
  bool under_log = false;
  /// It is added into the scores of a softmax.
  bool scores = false;

  void include(const Demand& other);
};

/// One entry for each value. `accumulates` says, by node, which products have no bound on their results; it may be
/// empty. `of_outputs` is what the graph around a subgraph asks of its outputs.
std::vector<Demand> find_demands(const Graph& graph, const std::vector<bool>& accumulates,
                                 const std::vector<Demand>& of_outputs = {});

/// What is asked of each output of an If's branches or of a Loop's body, given the `demands` of the graph around it.
std::vector<Demand> demands_on_inner_outputs(const Node& node, const std::vector<Demand>& demands);

}  // namespace kiln
