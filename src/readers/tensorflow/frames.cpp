#include "readers/tensorflow/frames.hpp"

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "support/format.hpp"

namespace kiln::tensorflow {
namespace {

bool is_op(const FlatNode& node, std::string_view op, std::size_t inputs) {
  return node.op.substr(node.op.starts_with("Ref") ? 3 : 0) == op && node.inputs.size() == inputs;
}

/// The nodes that `outputs` need, around the loops' back edges too.
std::vector<int> needed_in_loops(FlatGraph& graph, const std::vector<Edge>& outputs, FlatGraph::Follow follow) {
  std::vector<char> seen;
  std::vector<int> ids = graph.needed(outputs, follow, seen);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (!is_op(graph.node(ids[i]), "NextIteration", 1)) continue;
    const std::vector<int> more = graph.needed(graph.node(ids[i]).inputs, follow, seen);
    ids.insert(ids.end(), more.begin(), more.end());
  }
  return ids;
}

class FrameGatherer {
 public:
  /// A variable that is not among `read` only orders other nodes, as a loop's own counter does, and is not carried.
  FrameGatherer(FlatGraph& graph, const std::vector<int>& read) : graph_(graph), read_(read.begin(), read.end()) {}

  void find_variable(int id) {
    const FlatNode& node = graph_.node(id);
    if (is_op(node, "Enter", 1) && node.def->flag("is_constant")) return add_variable(id, node, {id, 0});
    if (!is_op(node, "Merge", 2)) return;
    for (const int first : {0, 1}) {
      const FlatNode &enter = graph_.node(node.inputs[first].node), &next = graph_.node(node.inputs[1 - first].node);
      if (is_op(enter, "Enter", 1) && is_op(next, "NextIteration", 1)) return add_variable(id, enter, next.inputs[0]);
    }
  }

  /// The Switch of a loop variable tells the loop's condition. The first LoopCond becomes the While node.
  void find_condition(int id) {
    FlatNode& node = graph_.node(id);
    if (!is_op(node, "Switch", 2) || !variables_.contains(node.inputs[0].node)) return;
    const FlatNode& condition = graph_.node(node.inputs[1].node);
    if (!is_op(condition, "LoopCond", 1)) return;
    Loop& loop = *variables_[node.inputs[0].node].loop;
    loop.frame.condition = condition.inputs[0];
    if (!loop.node) loop.node = node.inputs[1].node;
    node.op = kForward;
    node.inputs[1] = node.inputs[0];
  }

  void redirect_exit(int id) {
    FlatNode& node = graph_.node(id);
    if (!is_op(node, "Exit", 1)) return;
    const auto variable = variables_.find(graph_.source(node.inputs[0]).node);
    if (variable == variables_.end() || !variable->second.loop->node) {
      refuse("node '{}' (Exit) does not end a loop of the usual form", printable(node.name));
    }
    const auto& [loop, position] = variable->second;
    if (position) {
      node.op = kForward;
      node.inputs = {{*loop->node, *position}};
    } else {
      replace(id, "NoOp", {}).controls = {*loop->node};
    }
  }

  /// Returns the assertions that only the variables which are not carried lead to.
  std::vector<int> finish() {
    for (const auto& variable : variables_) replace(variable.first, kArgument, {});
    for (auto& [name, loop] : loops_) {
      if (!loop.node) continue;
      FlatNode& node = replace(*loop.node, "While", loop.initial);
      node.frame = std::make_shared<const Frame>(loop.frame);
      node.controls = loop.controls;
    }
    std::vector<char> seen;
    graph_.needed(carried_next_, FlatGraph::Follow::kDataAndControl, seen);
    std::vector<int> lost = graph_.needed(idle_next_, FlatGraph::Follow::kDataAndControl, seen);
    std::erase_if(lost, [&](int id) { return !is_assertion(graph_.node(id).op); });
    return lost;
  }

 private:
  struct Loop {
    Frame frame;
    std::vector<Edge> initial;
    std::vector<int> controls;
    std::optional<int> node;
  };
  struct Variable {
    Loop* loop = nullptr;
    std::optional<int> position;
  };

  void add_variable(int id, const FlatNode& enter, Edge next) {
    Loop& loop = loops_[{enter.scope, enter.def->text("frame_name")}];
    loop.controls.insert(loop.controls.end(), enter.controls.begin(), enter.controls.end());
    if (!read_.contains(id)) {
      variables_[id] = {&loop, {}};
      if (!graph_.is_cut(enter.inputs[0])) loop.controls.push_back(enter.inputs[0].node);
      idle_next_.push_back(next);
      return;
    }
    variables_[id] = {&loop, static_cast<int>(loop.initial.size())};
    carried_next_.push_back(next);
    loop.initial.push_back(enter.inputs[0]);
    loop.frame.variables.push_back({id, 0});
    loop.frame.next.push_back(next);
  }

  FlatNode& replace(int id, std::string_view op, std::vector<Edge> inputs) {
    FlatNode& node = graph_.node(id);
    node.op = op;
    node.inputs = std::move(inputs);
    node.controls.clear();
    return node;
  }

  FlatGraph& graph_;
  std::set<int> read_;
  std::vector<Edge> carried_next_, idle_next_;
  std::map<std::pair<int, std::string_view>, Loop> loops_;
  std::map<int, Variable> variables_;  ///< By the node that stands for one inside its loop.
};

}  // namespace

std::vector<int> gather_frames(FlatGraph& graph, const std::vector<Edge>& outputs) {
  const std::vector<int> ids = needed_in_loops(graph, outputs, FlatGraph::Follow::kDataAndControl);
  FrameGatherer gatherer(graph, needed_in_loops(graph, outputs, FlatGraph::Follow::kData));
  for (const int id : ids) gatherer.find_variable(id);
  for (const int id : ids) gatherer.find_condition(id);
  for (const int id : ids) gatherer.redirect_exit(id);
  return gatherer.finish();
}

}  // namespace kiln::tensorflow
