#include "readers/tensorflow/prune.hpp"

#include <algorithm>
#include <optional>
#include <set>

#include "readers/tensorflow/branches.hpp"
#include "readers/tensorflow/converter.hpp"
#include "readers/tensorflow/frames.hpp"
#include "readers/tensorflow/variable_writes.hpp"

namespace kiln::tensorflow {
namespace {

/// Follows TensorFlow's rule: a Switch kills one of its outputs, a node with a dead input is dead, and a Merge passes
/// on its one live input. Switches and Merges that are decided become forwarding nodes. Dropout that drops
/// nothing is a branch that is not taken too.
class BranchFolder {
 public:
  BranchFolder(Model& model, FlatGraph& graph, const std::map<Edge, Tensor>& pinned, const Builder& builder)
      : graph_(graph), pinned_(pinned), scratch_(builder.nested()), converter_(model, graph, scratch_) {
    for (const auto& [edge, value] : pinned) converter_.feed(edge, scratch_.literal(value));
  }

  void visit(int id) {
    FlatNode& node = graph_.node(id);
    std::vector<Edge> live = node.inputs;
    std::erase_if(live, [&](Edge edge) { return is_dead(edge); });
    const bool merge = is_merge(node);
    const bool dead_control = std::any_of(node.controls.begin(), node.controls.end(),
                                          [&](int control) { return dead_nodes_.contains(control); });
    if (merge ? live.empty() : dead_control || live.size() < node.inputs.size()) {
      dead_nodes_.insert(id);
      return;
    }
    if (merge && live.size() == 1) {
      node.op = kForward;
      node.inputs = live;
    } else if (const auto condition = is_switch(node) ? number(node.inputs[1]) : std::nullopt) {
      dead_edges_.insert({id, *condition != 0 ? 0 : 1});
      node.op = kForward;
      node.inputs[1] = node.inputs[0];
    } else if (const auto shape = shape_of_idle_dropout(node)) {
      node.op = kKeepAll;
      node.inputs = {*shape};
    }
    if (find_rule(node.op) != nullptr && !is_placeholder(node.op) && node.op != "NoOp" &&
        std::all_of(node.inputs.begin(), node.inputs.end(), [&](Edge edge) { return is_constant(edge); })) {
      constant_nodes_.insert(id);
    }
  }

  bool is_dead(Edge edge) const {
    return !graph_.is_cut(edge) && (dead_nodes_.contains(edge.node) || dead_edges_.contains(edge));
  }

  /// The attribute of the branch that an If never takes, if there is one.
  std::string_view idle_branch(const FlatNode& node) {
    const auto condition =
        node.op == "If" && !node.merges && !node.inputs.empty() ? number(node.inputs[0]) : std::nullopt;
    return !condition ? "" : *condition != 0 ? "else_branch" : "then_branch";
  }

 private:
  bool is_constant(Edge edge) const {
    return graph_.is_cut(edge) ? pinned_.contains(edge) : constant_nodes_.contains(edge.node);
  }

  std::optional<double> number(Edge edge) {
    const auto known = is_constant(edge) ? scratch_.known_value(converter_.value(edge)) : std::nullopt;
    return known && known->size() == 1 ? std::optional(known->to_doubles()[0]) : std::nullopt;
  }

  /// The shape of a draw from [`low`, `low` + 1), which is written as RandomUniform * 1 + a + b.
  std::optional<Edge> shape_of_draw(Edge edge, double low, int depth = 4) {
    edge = graph_.source(edge, true);
    if (graph_.is_cut(edge) || depth == 0) return {};
    const FlatNode& node = graph_.node(edge.node);
    if (node.op == "RandomUniform" && node.inputs.size() == 1 && low == 0) return node.inputs[0];
    const bool adds = node.op == "Add" || node.op == "AddV2";
    if ((!adds && node.op != "Mul") || node.inputs.size() != 2) return {};
    for (const int side : {0, 1}) {
      const auto other = number(node.inputs[1 - side]);
      if (other && (adds || *other == 1)) return shape_of_draw(node.inputs[side], low - (adds ? *other : 0), depth - 1);
    }
    return {};
  }

  /// Dropout's mask is floor(keep_prob + draw) or draw >= rate. Gives its shape if it keeps everything.
  std::optional<Edge> shape_of_idle_dropout(const FlatNode& node) {
    if (node.op == "Floor" && node.inputs.size() == 1) return shape_of_draw(node.inputs[0], 1);
    if (node.op != "GreaterEqual" || node.inputs.size() != 2) return {};
    const auto shape = shape_of_draw(node.inputs[0], 0);
    return shape && number(node.inputs[1]) == 0 ? shape : std::nullopt;
  }

  FlatGraph& graph_;
  const std::map<Edge, Tensor>& pinned_;
  Builder scratch_;
  Converter converter_;
  std::set<int> dead_nodes_, constant_nodes_;
  std::set<Edge> dead_edges_;
};

void refuse_unsupported(const Model& model, FlatGraph& graph, const std::vector<int>& order) {
  const GraphDef& library = model.graph();
  const auto is_unknown = [&](std::string_view op) { return find_rule(op) == nullptr && !model.is_custom(op); };
  UnsupportedOps unsupported;
  bool any = false;
  std::vector<const Body*> bodies;
  const auto note_functions = [&](const NodeDef& def) {
    for (const auto& attribute : def.attributes) {
      const auto callee = library.functions.find(attribute.second.message(10).text(1));
      if (callee == library.functions.end()) continue;
      if (std::find(bodies.begin(), bodies.end(), &callee->second) == bodies.end()) bodies.push_back(&callee->second);
    }
  };
  for (const int id : order) {
    const FlatNode& node = graph.node(id);
    if (is_unknown(node.op)) {
      unsupported.add(std::string(node.op), node.name);
      any = true;
    }
  }
  // Branches and loop bodies are judged when they are built, since a branch may be dead. But a model that is refused
  // anyway gets the whole list now.
  if (!any) return;
  for (const int id : order) {
    if (find_rule(graph.node(id).op) != nullptr) note_functions(*graph.node(id).def);
  }
  for (std::size_t i = 0; i < bodies.size(); ++i) {
    for (const NodeDef& def : bodies[i]->nodes) {
      note_functions(def);
      if (is_unknown(def.op) && !library.functions.contains(def.op) && def.op != "Assert") {
        unsupported.add(std::string(def.op), std::string(def.name));
      }
    }
  }
  unsupported.refuse_if_any("TensorFlow");
}

}  // namespace

std::string pinning_remedy(FlatGraph& graph, Edge condition) {
  std::set<std::string> names;
  const auto note = [&](Edge edge) {
    edge = graph.source(edge);
    if (graph.is_cut(edge) || is_placeholder(graph.node(edge.node).op)) names.insert(graph.name_of(edge));
  };
  note(condition);
  for (const int id : graph.needed({condition})) std::ranges::for_each(graph.node(id).inputs, note);
  return format(". The graph branches on a value that is known only at run time, from {}; pin it with 'constants'",
                printable(join(std::vector(names.begin(), names.end()))));
}

Pruned prune(Model& model, FlatGraph& graph, const std::vector<Edge>& outputs, const std::map<Edge, Tensor>& pinned,
             const Builder& builder) {
  for (const int id : gather_frames(graph, outputs)) {
    model.leave_out_assertion(graph.node(id).name, "it lies in a part of a loop that no output depends on");
  }
  const std::vector<int> everything = graph.needed(outputs, FlatGraph::Follow::kDataAndControl);
  BranchFolder folder(model, graph, pinned, builder);
  for (const int id : everything) folder.visit(id);
  for (const Edge output : outputs) {
    if (folder.is_dead(output)) refuse("'{}' lies in a branch that is not taken", printable(graph.name_of(output)));
  }

  std::vector<int> alive = everything;
  std::erase_if(alive, [&](int id) { return folder.is_dead({id, 0}) && folder.is_dead({id, 1}); });
  const auto open = std::ranges::find_if(alive, [&](int id) { return is_switch(graph.node(id)); });
  const std::string remedy = open == alive.end() ? "" : pinning_remedy(graph, graph.node(*open).inputs[1]);
  gather_branches(graph, alive, outputs);

  const std::vector<int> order = graph.needed(outputs);
  const std::set<int> read(order.begin(), order.end());
  VariableWrites writes(model.graph());
  for (const int id : everything) {
    const FlatNode& node = graph.node(id);
    // Calls are inlined, and an If or While that is read has its functions judged as they are built.
    if (node.op == kForward || folder.is_dead({id, 0})) continue;
    if (read.contains(id) && (node.op == "If" || node.op == "While")) continue;
    for (const std::size_t input : writes.written_inputs(*node.def, folder.idle_branch(node))) {
      if (input >= node.inputs.size()) continue;
      const Edge variable = graph.source(node.inputs[input], true);
      if (!read.contains(variable.node) && !graph.is_cut(variable)) continue;
      refuse("node '{}' ({}) changes the variable '{}', but an engine keeps no state between runs{}",
             printable(node.name), printable(node.op), printable(graph.node(variable.node).name), remedy);
    }
  }
  refuse_unsupported(model, graph, order);
  return {order, alive};
}

}  // namespace kiln::tensorflow
