#include "readers/tensorflow/branches.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "support/format.hpp"

namespace kiln::tensorflow {
namespace {

/// The conditions on which a tensor exists, each with the value that it must have.
using Conditions = std::set<std::pair<Edge, bool>>;

struct Place {
  Conditions conditions;
  int stage = 0;  ///< The most Merge nodes on a path to it. Those of one stage cannot depend on each other.

  void add(const Place& other) {
    conditions.insert(other.conditions.begin(), other.conditions.end());
    stage = std::max(stage, other.stage);
  }
};

class BranchGatherer {
 public:
  explicit BranchGatherer(FlatGraph& graph) : graph_(graph) {}

  Place place_of(Edge edge) {
    if (graph_.is_cut(edge)) return {};
    Place place = places_[edge.node];
    if (is_switch(graph_.node(edge.node))) place.conditions.emplace(condition_of(edge.node), edge.output == 1);
    return place;
  }

  void visit(int id) {
    FlatNode& node = graph_.node(id);
    Place& place = places_[id];
    for (const Edge input : node.inputs) place.add(place_of(input));
    if (is_switch(node)) switches_.push_back(id);
    if (is_merge(node)) return add_merge(id, place);
    for (const int control : node.controls) place.add(places_[control]);
    if (is_assertion(node.op)) node.is_conditional |= !runs_whenever_it_fails(node, place);
  }

  void finish() {
    for (const int id : switches_) {
      FlatNode& node = graph_.node(id);
      node.op = kForward;
      node.inputs[1] = node.inputs[0];
    }
    // By stage, so that an inner If is whole before the one around it looks at its inputs.
    for (auto& [key, group] : groups_) make_if(std::get<Edge>(key), group);
  }

 private:
  struct Group {
    std::vector<int> nodes;
    Merges merges;
  };

  Edge condition_of(int id) { return graph_.source(graph_.node(id).inputs[1], true); }

  /// TensorFlow puts an Assert in the false branch of its own condition, so that its message is made only then.
  bool runs_whenever_it_fails(const FlatNode& assertion, const Place& place) {
    if (place.conditions.empty()) return true;
    if (assertion.op != "Assert" || assertion.inputs.empty()) return false;
    const FlatNode& tested = graph_.node(graph_.source(assertion.inputs[0], true).node);
    return is_switch(tested) && place.conditions == Conditions{{graph_.source(tested.inputs[0], true), false}};
  }

  /// The If that a Merge becomes no longer leads into its branches, and a loop's body is pruned more than once.
  void keep_assertions(FlatNode& merge) {
    for (const Edge input : merge.inputs) {
      if (graph_.is_cut(input)) continue;
      for (const int control : std::vector(graph_.node(input.node).controls)) {
        if (is_assertion(graph_.node(control).op)) merge.controls.push_back(control);
      }
    }
  }

  void add_merge(int id, Place& place) {
    FlatNode& node = graph_.node(id);
    keep_assertions(node);
    const Conditions first = node.inputs.size() == 2 ? place_of(node.inputs[0]).conditions : Conditions();
    for (const auto& [condition, truth] : first) {
      if (!place_of(node.inputs[1]).conditions.contains({condition, !truth})) continue;
      place.conditions.erase({condition, true});
      place.conditions.erase({condition, false});
      Group& group = groups_[{++place.stage, condition, place.conditions}];
      group.nodes.push_back(id);
      group.merges.results[truth].push_back(node.inputs[0]);
      group.merges.results[!truth].push_back(node.inputs[1]);
      group.merges.is_true_first.push_back(truth);
      return;
    }
  }

  /// Adds the tensors from outside a branch that its nodes read.
  void find_captured(std::vector<Edge> pending, const std::pair<Edge, bool>& branch, std::set<Edge>& captured) {
    std::set<int> seen;
    while (!pending.empty()) {
      const Edge edge = graph_.source(pending.back());
      pending.pop_back();
      if (graph_.is_cut(edge) || !places_[edge.node].conditions.contains(branch)) {
        captured.insert(edge);
      } else if (seen.insert(edge.node).second) {
        std::ranges::copy(graph_.node(edge.node).inputs, std::back_inserter(pending));
      }
    }
  }

  void make_if(Edge condition, Group& group) {
    std::set<Edge> captured;
    for (const bool truth : {false, true}) find_captured(group.merges.results[truth], {condition, truth}, captured);
    group.merges.captured.assign(captured.begin(), captured.end());
    const int id = group.nodes[0];
    for (int i = 1; i < std::ssize(group.nodes); ++i) {
      FlatNode& merge = graph_.node(group.nodes[i]);
      merge.op = kForward;
      merge.inputs = {{id, 2 * i}, {id, 2 * i + 1}};
    }
    FlatNode& node = graph_.node(id);
    node.op = "If";
    node.inputs = {condition};
    node.inputs.insert(node.inputs.end(), captured.begin(), captured.end());
    node.merges = std::make_shared<const Merges>(std::move(group.merges));
  }

  FlatGraph& graph_;
  std::map<int, Place> places_;
  std::vector<int> switches_;
  std::map<std::tuple<int, Edge, Conditions>, Group> groups_;
};

}  // namespace

bool is_switch(const FlatNode& node) {
  return (node.op == "Switch" || node.op == "RefSwitch") && node.inputs.size() == 2;
}

bool is_merge(const FlatNode& node) { return node.op == "Merge" || node.op == "RefMerge"; }

void gather_branches(FlatGraph& graph, const std::vector<int>& ids, const std::vector<Edge>& outputs) {
  BranchGatherer gatherer(graph);
  for (const int id : ids) gatherer.visit(id);
  for (const Edge output : outputs) {
    const Conditions conditions = gatherer.place_of(output).conditions;
    if (conditions.empty()) continue;
    refuse("'{}' exists only for one value of '{}'; pin that with 'constants'", printable(graph.name_of(output)),
           printable(graph.name_of(conditions.begin()->first)));
  }
  gatherer.finish();
}

}  // namespace kiln::tensorflow
