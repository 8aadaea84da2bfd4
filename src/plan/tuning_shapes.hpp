#pragma once

#include <optional>
#include <vector>

#include "plan/state_layout.hpp"

namespace kiln {

struct TuningShapes {
  /// `opt` first. Each binds every symbol, those that only a run finds by a guess.
  std::vector<Bindings> shapes;
  /// Whether the model accepts them. If not, there is only the first, and nothing may be run at it.
  bool runnable = true;
  /// Whether there are also sizes for each branch that they do not take, so that every kernel can be timed.
  bool timeable = true;
};

TuningShapes choose_tuning_shapes(const Model& model);
/// Sizes near `optimal` at which a decoder takes one token; nothing for any other model.
std::optional<Bindings> sizes_of_one_token(const Model& model, const StateLayout& state, const Bindings& optimal);

/// Those of the `outer` shapes that suit a subgraph, moved to nearby sizes where need be.
std::vector<Bindings> shapes_for_subgraph(const Graph& subgraph, const std::vector<Bindings>& outer);

/// Sizes at which a graph runs quickly, and no tensor is empty that need not be; nothing if it takes none that we try.
/// Axes other than the batch are cut to `longest` first.
std::optional<Bindings> choose_small_sizes(const Graph& graph, const std::vector<Bindings>& preferred,
                                           std::int64_t longest = 32);

}  // namespace kiln
