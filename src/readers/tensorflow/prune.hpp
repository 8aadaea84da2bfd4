#pragma once

#include <map>
#include <vector>

#include "ir/builder.hpp"
#include "readers/tensorflow/flat_graph.hpp"
#include "readers/tensorflow/model.hpp"

namespace kiln::tensorflow {

/// Both lists are in order.
struct Pruned {
  std::vector<int> read;  ///< The nodes whose results the outputs need.
  std::vector<int> run;   ///< Those that TensorFlow would run, for control too.
};

/// Folds each Switch and Merge whose condition is constant or `pinned`, and makes Ifs of the others. Refuses all
/// unsupported ops that `outputs` still need at once, and a graph that changes a variable which it reads. Nothing is
/// added to `builder`.
Pruned prune(Model& model, FlatGraph& graph, const std::vector<Edge>& outputs, const std::map<Edge, Tensor>& pinned,
             const Builder& builder);

/// The end of a refusal, which names the inputs that decide `condition`.
std::string pinning_remedy(FlatGraph& graph, Edge condition);

inline bool is_placeholder(std::string_view op) { return op == "Placeholder" || op == "PlaceholderV2"; }

}  // namespace kiln::tensorflow
