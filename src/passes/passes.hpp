// Device-neutral rewrites.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/builder.hpp"
#include "support/reporter.hpp"

namespace kiln {

struct PassContext {
  Evaluator evaluator = nullptr;
  Reporter reporter;  ///< A fusion that declines says why at the debug level.
  std::vector<std::string> disabled;
  /// Called, if set, with the graph after each pass.
  std::function<void(std::string_view pass, const Graph& graph)> after_pass;
  /// In the source model's constants; by default, in the graph's own. It bounds constant folding.
  std::optional<std::int64_t> stored_elements = {};
};

struct Pass {
  std::string_view name, description;
  Graph (*run)(const Graph& graph, const PassContext& context);
};

/// In the constants of a graph and its subgraphs.
std::int64_t stored_elements(const Graph& graph);

std::vector<Pass> all_passes();

/// A pass's own name for what the user typed, which may end in "_pass".
std::string plain_pass_name(std::string_view typed);
/// The same for each. Refuses a name that is neither here nor in device_passes.hpp.
std::vector<std::string> resolve_pass_names(const std::vector<std::string>& names);

/// Runs every pass that is not disabled, on subgraphs too. The types of inputs and outputs do not change.
Graph optimize(const Graph& graph, const PassContext& context);

/// The two halves of `optimize`. Between them every layer is still a node of its own, which quantisation needs.
Graph simplify(const Graph& graph, const PassContext& context);
Graph fuse(const Graph& graph, const PassContext& context);

}  // namespace kiln
