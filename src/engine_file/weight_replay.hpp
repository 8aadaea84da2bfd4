// Computes an engine's weights again from new Params, by the recipes that folding recorded.
#pragma once

#include <map>
#include <string>
#include <unordered_set>

#include "ir/graph.hpp"

namespace kiln {

/// The Params behind a graph's weights.
struct ParamIndex {
  explicit ParamIndex(const Graph& graph) { add(graph); }

  std::map<std::string, TensorType> types;
  /// The present elements of those that the engine still holds as they came.
  std::map<std::string, Tensor> held;

 private:
  void add(const Graph& graph);
  void add(const Recipe& recipe);

  std::unordered_set<const Recipe*> seen_;
};

/// `graph` with the weights that depend on `fresh` computed again. Refuses one that also needs a Param that `held`
/// lacks.
Graph replay_weights(const Graph& graph, const std::map<std::string, Tensor>& fresh,
                     const std::map<std::string, Tensor>& held);

/// `source` without the elements of those weights that `refittable` Params decide. It cannot run.
Graph without_weights(const Graph& source, const ParamIndex& refittable);
/// Undoes `without_weights`. Refuses if a Param is missing.
Graph with_weights(const Graph& skeleton, const std::map<std::string, Tensor>& params);

}  // namespace kiln
