#include "plan/partition.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "backends/faults.hpp"
#include "backends/reference/reference.hpp"
#include "ir/compose.hpp"
#include "ir/decompose.hpp"
#include "ir/rewrite.hpp"
#include "passes/passes.hpp"
#include "support/format.hpp"
#include "support/pattern.hpp"

namespace kiln {
namespace {

void find_named(const std::string& pattern, const Graph& graph, std::vector<const Node*>& found) {
  const auto is_named = [&](const SourceNode& source) { return names_node({&pattern, 1}, source.name, source.op); };
  for (const Node* node : graph.nodes()) {
    if (std::ranges::any_of(node->sources, is_named)) found.push_back(node);
    for (const auto& inner : subgraphs_of(node->op)) find_named(pattern, *inner, found);
  }
}

/// The runtime itself carries these out, between segments.
bool belongs_to_no_device(const Node* node) {
  return decides_sizes(node->op) && !node->op.is<op::ReadDims>() && !node->op.is<op::Opaque>();
}

/// Why the fallback must run `node`; empty if the device may.
std::string reason_to_leave(const Node& node, const Devices& devices) {
  if (is_leaf(node.op) || decides_sizes(node.op)) return {};
  for (const SourceNode& source : node.sources) {
    if (names_node(devices.options().config.exclude, source.name, source.op)) {
      return format("`exclude` names node '{}' ({})", printable(source.name), printable(source.op));
    }
  }
  const auto declined = devices[Place::kDevice].declines(node);
  return declined ? format("{}: {}", node.describe(), *declined) : std::string();
}

/// For each node, those that must wait for it: for its results, or for a size that it finds.
std::vector<std::vector<std::size_t>> followers_of(const Graph& graph, const SymbolSet& known) {
  std::vector<std::vector<std::size_t>> followers(graph.nodes().size());
  std::map<std::string, std::size_t, std::less<>> finders;
  for (const Node* node : graph.nodes()) {
    for (const Value operand : node->inputs) {
      if (!is_leaf(operand.node().op)) followers[operand.node().position].push_back(node->position);
    }
    if (finders.empty() && !decides_sizes(node->op)) continue;
    for (const auto& [name, symbol] : symbols_of(*node)) {
      if (const auto finder = finders.find(name); finder != finders.end()) {
        followers[finder->second].push_back(node->position);
      } else if (decides_sizes(node->op) && !known.contains(name)) {
        finders.emplace(name, node->position);
      }
    }
  }
  return followers;
}

/// A kernel looks through the views that it reads, and so depends on their sizes too.
bool depends_on(const Node& node, const SymbolSet& symbols) {
  const auto through_view = [&](Value operand) {
    return is_view(operand.node().op) && depends_on(operand.node(), symbols);
  };
  return mentions(node, symbols) || std::ranges::any_of(node.inputs, through_view);
}

/// The nodes that depend on a symbol that differs in each step, and those that they wait for.
std::vector<bool> prelude_of(const Graph& graph, const std::vector<std::vector<std::size_t>>& followers,
                             const SymbolSet& step_symbols) {
  std::vector<bool> in_prelude(followers.size());
  for (std::size_t at = step_symbols.empty() ? 0 : followers.size(); at-- > 0;) {
    in_prelude[at] = depends_on(*graph.nodes()[at], step_symbols) ||
                     std::ranges::any_of(followers[at], [&](std::size_t next) -> bool { return in_prelude[next]; });
  }
  return in_prelude;
}

/// Stays in one place for as long as any node there is ready.
std::vector<NodeGroup> schedule(const Graph& graph, const std::vector<std::vector<std::size_t>>& followers,
                                const std::vector<std::string>& reasons, const std::vector<bool>& in_prelude) {
  // Work away from the device goes first, so that what waits for it can join the device's next group.
  enum Lane : std::size_t { kSizing, kOnFallback, kPrelude, kOnDevice, kLanes };
  std::array<std::set<std::size_t>, kLanes> ready;
  const auto make_ready = [&](std::size_t at) {
    const Lane on_device = in_prelude[at] ? kPrelude : kOnDevice;
    ready[decides_sizes(graph.nodes()[at]->op) ? kSizing : reasons[at].empty() ? on_device : kOnFallback].insert(at);
  };
  std::vector<int> waits(followers.size());
  for (const auto& list : followers) std::ranges::for_each(list, [&](std::size_t at) { ++waits[at]; });
  for (const Node* node : graph.nodes()) {
    if (!is_leaf(node->op) && waits[node->position] == 0) make_ready(node->position);
  }

  std::vector<NodeGroup> groups;
  for (;;) {
    const std::size_t lane = std::ranges::find_if_not(ready, std::ranges::empty) - ready.begin();
    if (lane == kLanes) return groups;
    NodeGroup& group = groups.emplace_back();
    group.place = lane == kOnFallback ? Place::kFallback : Place::kDevice;
    do {
      const std::size_t at = ready[lane].extract(ready[lane].begin()).value();
      group.nodes.push_back(graph.nodes()[at]);
      for (const std::size_t follower : followers[at]) {
        if (--waits[follower] == 0) make_ready(follower);
      }
    } while (lane != kSizing && !ready[lane].empty());
  }
}

/// Counts the source's nodes, since one fused node stands for several.
std::size_t source_node_count(const NodeGroup& group) {
  std::set<std::string> names;
  std::size_t unnamed = 0;
  for (const Node* node : group.nodes) {
    for (const SourceNode& source : node->sources) names.insert(source.name);
    unnamed += node->sources.empty() ? 1 : 0;
  }
  return names.size() + unnamed;
}

/// Gives the fallback the device's groups that are not worth a switch. Returns whether there was one.
bool give_up_small_groups(const std::vector<NodeGroup>& groups, int least, std::vector<std::string>& reasons) {
  const auto is_fallback = [&](std::size_t i) { return i < groups.size() && groups[i].place == Place::kFallback; };
  bool changed = false;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    if (is_fallback(i) || decides_sizes(groups[i].nodes[0]->op) || !(is_fallback(i - 1) || is_fallback(i + 1)))
      continue;
    if (source_node_count(groups[i]) >= static_cast<std::size_t>(least)) continue;
    for (const Node* node : groups[i].nodes) {
      reasons[node->position] =
          format("{} is in a run of fewer than {} nodes (`min_segment_size`)", node->describe(), least);
    }
    changed = true;
  }
  return changed;
}

void explain_cuts(std::vector<NodeGroup>& groups, const std::vector<std::string>& reasons) {
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const Node& first = *groups[i].nodes[0];
    std::string& reason = groups[i].reason;
    if (groups[i].place == Place::kFallback) {
      std::vector<std::string> causes;
      for (const Node* node : groups[i].nodes) causes.push_back(reasons[node->position]);
      std::ranges::stable_partition(causes, [](const std::string& cause) { return !cause.ends_with("size`)"); });
      reason = causes[0];
    } else if (first.op.is<op::Opaque>()) {
      reason = format("{} has a kernel from outside", first.describe());
    } else if (decides_sizes(first.op)) {
      reason = format("{} depends on data that must be seen first", first.describe());
    } else if (i > 0) {
      reason = groups[i - 1].place == Place::kFallback     ? "back from the fallback"
               : decides_sizes(groups[i - 1].nodes[0]->op) ? "its sizes are now known"
                                                           : "the rest does not depend on the length of the past";
    }
  }
}

}  // namespace

std::shared_ptr<const Graph> prepare_for_device(std::shared_ptr<const Graph> graph, const Devices& devices) {
  const Backend& backend = devices[Place::kDevice];
  const auto is_declined = [&](const Node* node) {
    // The fallback has no kernel for a recurrence that is excluded.
    if (node->op.is<op::Recurrent>()) return !reason_to_leave(*node, devices).empty();
    return is_composite(node->op) && backend.declines(*node);
  };
  if (std::ranges::any_of(graph->nodes(), is_declined)) {
    const Graph spelled = rewrite(*graph, reference::evaluate, [&](Rewriter& rewriter, const Node& node) {
      if (!is_declined(&node)) return std::vector<Value>();
      const auto* attention = node.op.as<op::Attention>();
      if (attention && is_half(node.output().dtype()) && !backend.memory().is_host()) {
        return std::vector{decompose_half_attention(rewriter.builder(), *attention, rewriter.operands(node))};
      }
      return std::vector{decompose(rewriter.builder(), node.op, rewriter.operands(node))};
    });
    const PassContext quiet{reference::evaluate, {}, resolve_pass_names(devices.options().config.disable_passes)};
    graph = std::make_shared<const Graph>(fuse(spelled, quiet));
  }
  if (std::optional<Graph> checked = reporting_nans(*graph, devices.options().config))
    graph = std::make_shared<const Graph>(std::move(*checked));
  std::optional<Graph> prepared = backend.prepare(*graph);
  return prepared ? std::make_shared<const Graph>(std::move(*prepared)) : graph;
}

std::vector<NodeGroup> partition(const Graph& graph, const SymbolSet& known, const SymbolSet& step_symbols,
                                 const Devices& devices) {
  const Config& config = devices.options().config;
  std::vector<std::string> reasons;
  for (const Node* node : graph.nodes()) {
    const std::string& reason = reasons.emplace_back(reason_to_leave(*node, devices));
    if (!reason.empty() && config.fallback == "none") {
      refuse("{} cannot run the whole model, and `fallback` is none: {}", devices[Place::kDevice].name(), reason);
    }
  }
  const auto followers = followers_of(graph, known);
  const std::vector<bool> in_prelude = prelude_of(graph, followers, step_symbols);
  std::vector<NodeGroup> groups = schedule(graph, followers, reasons, in_prelude);
  if (give_up_small_groups(groups, config.min_segment_size, reasons))
    groups = schedule(graph, followers, reasons, in_prelude);
  explain_cuts(groups, reasons);
  return groups;
}

bool needs_fallback(const Graph& graph, const Devices& devices) {
  return std::ranges::any_of(graph.nodes(), [&](const Node* node) { return !reason_to_leave(*node, devices).empty(); });
}

void check_exclusions(const Graph& model, const Config& config, const Reporter& reporter) {
  for (const std::string& pattern : config.exclude) {
    std::vector<const Node*> named;
    find_named(pattern, model, named);
    if (named.empty()) refuse("exclude: '{}' matches no node and no op type", printable(pattern));
    if (const auto kept = std::ranges::find_if(named, belongs_to_no_device); kept != named.end()) {
      reporter.warn(format("exclude: '{}' cannot move {}, which the runtime carries out between segments",
                           printable(pattern), (*kept)->describe()));
    }
  }
}

}  // namespace kiln
