// Decides in which type each tensor is stored and each layer computes.
#pragma once

#include <functional>
#include <vector>

#include "ir/graph.hpp"
#include "kiln/config.hpp"
#include "passes/passes.hpp"

namespace kiln {

/// The inputs of one run, in the graph's order and types.
using Feed = std::vector<Tensor>;
using Runner = std::function<std::vector<Tensor>(const Feed&)>;

/// What deciding by measurement needs from the runtime.
struct PrecisionHost {
  /// Makes a graph runnable as it is, on the CPU, with every tensor rounded to its type.
  std::function<Runner(Graph)> compile;
  /// Copies a view of GPU memory to the host.
  std::function<Tensor(const TensorView&)> download;
};

struct DecidedGraph {
  Graph graph;
  PrecisionReport report;
};

/// Refuses precision settings that contradict each other or the model.
void check_precision_settings(const Graph& model, const Config& config);

/// Optimises a model and gives it the precision that `config` asks for. Reads the data, if there is any.
DecidedGraph optimize_for_precision(const Graph& model, const Config& config, const PassContext& context,
                                    const PrecisionHost& host);

/// Stores the activations and product weights of an optimised graph in the float type that `config` asks for, narrower
/// or wider than the model's, but for those that rule says must stay float32. Inputs and outputs keep their types.
Graph narrow_floats(const Graph& graph, const Config& config, const PassContext& context);

}  // namespace kiln
