// Divides a graph between its device and the fallback.
#pragma once

#include <string>
#include <vector>

#include "plan/devices.hpp"
#include "plan/symbols.hpp"
#include "support/reporter.hpp"

namespace kiln {

/// Nodes that run together, in the graph's order. A node that decides sizes is a group by itself.
struct NodeGroup {
  Place place = Place::kDevice;
  std::vector<const Node*> nodes;
  std::string reason;  ///< Why it is not part of the group before it.
};

/// The graph as the device wants it, with the composites that it declines spelled out.
std::shared_ptr<const Graph> prepare_for_device(std::shared_ptr<const Graph> graph, const Devices& devices);

/// As few groups as the dependencies allow, in running order. Inputs and constants are in none. `known` holds the
/// symbols that are bound before the graph starts. Nodes that depend on `step_symbols` come first, in a group of their
/// own.
std::vector<NodeGroup> partition(const Graph& graph, const SymbolSet& known, const SymbolSet& step_symbols,
                                 const Devices& devices);

bool needs_fallback(const Graph& graph, const Devices& devices);

/// Refuses a pattern of `exclude` that names no node, and warns of one that names a node that cannot move.
void check_exclusions(const Graph& model, const Config& config, const Reporter& reporter);

}  // namespace kiln
