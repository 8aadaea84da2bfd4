// Decides in which type each tensor is stored and each layer computes.
#pragma once

#include <functional>
#include <optional>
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
  /// The same, but 16-bit floats are held in float32.
  std::function<Runner(Graph)> compile_unrounded;
  /// Small sizes at which a graph can run, for every symbol; nothing if none are found.
  std::function<std::optional<Bindings>(const Graph&)> small_sizes;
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

}  // namespace kiln
