#include "readers/tensorflow/flat_graph.hpp"

#include <algorithm>
#include <charconv>

#include "ir/limits.hpp"
#include "readers/tensorflow/custom.hpp"
#include "support/format.hpp"

namespace kiln::tensorflow {
namespace {

/// Outputs from here on stand for those of an unsupported op whose numbers are not known.
constexpr int kUnknownOutput = 1 << 24;

[[noreturn]] void refuse_expansion() { refuse("the model expands to more than {} nodes", kMaxNodes); }

/// Splits "name:3". Without a number, the output is 0.
std::pair<std::string_view, int> split_output(std::string_view tensor) {
  const std::size_t colon = tensor.rfind(':');
  if (colon == std::string_view::npos) return {tensor, 0};
  int output = 0;
  const char* end = tensor.data() + tensor.size();
  const auto parsed = std::from_chars(tensor.data() + colon + 1, end, output);
  if (parsed.ec != std::errc() || parsed.ptr != end || output < 0 || output >= kUnknownOutput) return {tensor, 0};
  return {tensor.substr(0, colon), output};
}

}  // namespace

FlatGraph::FlatGraph(const GraphDef& library, const Body& body, const std::string& prefix) : library_(&library) {
  static const NodeDef argument;
  std::vector<Edge> arguments;
  for (const std::string_view name : body.arguments) {
    arguments.push_back({size(), 0});
    nodes_.push_back({.def = &argument, .name = prefix + std::string(name), .op = kArgument, .linked = true});
  }
  instantiate(body, prefix, std::move(arguments), 0);
}

int FlatGraph::instantiate(const Body& body, const std::string& prefix, std::vector<Edge> arguments, int depth) {
  if (depth > kMaxCallDepth) refuse("functions call themselves, or nest deeper than {}", kMaxCallDepth);
  if (arguments.size() != body.arguments.size()) {
    refuse("'{}' passes {} arguments to a function of {}", printable(prefix), arguments.size(), body.arguments.size());
  }
  const int scope = static_cast<int>(scopes_.size());
  scopes_.push_back({&body, prefix, std::move(arguments), size(), depth});
  for (const NodeDef& def : body.nodes) {
    std::string name = prefix + std::string(def.name);
    while (!ids_.emplace(name, size()).second) name += format("_{}", size());
    if (std::string own = scopes_[0].prefix + std::string(def.name); ids_.emplace(own, size()).second) name = own;
    nodes_.push_back({.def = &def, .name = std::move(name), .op = def.op, .scope = scope});
  }
  return scope;
}

int FlatGraph::position(const Scope& scope, std::string_view name) const {
  const auto found = scope.body->positions.find(name);
  if (found == scope.body->positions.end()) refuse("the graph refers to a missing node '{}'", printable(name));
  return scope.first_node + found->second;
}

int FlatGraph::first_output(int id, std::string_view output_name) {
  const std::string_view op = nodes_[id].def->op;
  if (const auto callee = library_->functions.find(op); callee != library_->functions.end()) {
    const auto& names = callee->second.result_names;
    return static_cast<int>(std::find(names.begin(), names.end(), output_name) - names.begin());
  }
  const OpRule* rule = find_rule(op);
  if (const auto defined = library_->op_defs.find(op); rule == nullptr && defined != library_->op_defs.end()) {
    return first_output_in(defined->second, *nodes_[id].def, output_name).value_or(kUnknownOutput);
  }
  if (rule == nullptr || rule->outputs.empty()) {
    return only_output_.emplace(id, output_name).first->second == output_name ? 0 : kUnknownOutput;
  }
  for (int index = 0; !nth_name(rule->outputs, index).empty(); ++index) {
    if (nth_name(rule->outputs, index) == output_name) return index;
  }
  return kUnknownOutput;
}

Edge FlatGraph::resolve(const Scope& scope, std::string_view reference) {
  const auto [name, index] = split_output(reference);
  if (!scope.body->is_function) return {position(scope, name), index};
  // Inside a function an edge is "argument", or "node:output_name:index".
  const std::size_t colon = name.find(':');
  if (colon == std::string_view::npos) {
    const auto& names = scope.body->arguments;
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) refuse("a function refers to a missing argument '{}'", printable(name));
    return scope.arguments[found - names.begin()];
  }
  const int id = position(scope, name.substr(0, colon));
  return {id, first_output(id, name.substr(colon + 1)) + index};
}

std::vector<Edge> FlatGraph::results_of(int scope) {
  std::vector<Edge> edges;
  for (const std::string_view result : scopes_[scope].body->results) edges.push_back(resolve(scopes_[scope], result));
  return edges;
}

void FlatGraph::link(FlatNode& node) {
  const Scope& scope = scopes_[node.scope];
  for (const std::string_view input : node.def->inputs) {
    if (!input.starts_with('^')) {
      node.inputs.push_back(resolve(scope, input));
    } else if (!scope.body->is_function || scope.body->positions.contains(input.substr(1))) {
      node.controls.push_back(position(scope, input.substr(1)));
    }
  }
  // A call counts again as the calls inside it are inlined, so only the outermost are counted.
  if (scope.depth == 0 && (called_nodes_ += library_->nodes_called_by(*node.def)) > kMaxNodes) refuse_expansion();
  if (size() > kMaxNodes) refuse_expansion();
  const bool partitioned = node.op == "PartitionedCall" || node.op == "StatefulPartitionedCall";
  if (!partitioned && !library_->functions.contains(node.op)) return;
  const Body& callee = library_->function(partitioned ? node.def->function("f") : node.op);
  const int inlined = instantiate(callee, format("{}{}/", scope.prefix, node.def->name), node.inputs, scope.depth + 1);
  node.op = kForward;
  node.inputs = results_of(inlined);
  for (const std::string_view effect : callee.effects) node.controls.push_back(position(scopes_[inlined], effect));
}

FlatNode& FlatGraph::node(int id) {
  FlatNode& found = nodes_[id];
  if (!std::exchange(found.linked, true)) link(found);
  return found;
}

std::optional<Edge> FlatGraph::find(std::string_view tensor) const {
  const auto [name, output] = split_output(tensor);
  const auto found = ids_.find(std::string(name));
  if (found == ids_.end()) return {};
  return Edge{found->second, output};
}

Edge FlatGraph::at(std::string_view tensor) const {
  if (const auto edge = find(tensor)) return *edge;
  std::vector<std::string> names;
  for (const FlatNode& each : nodes_) names.push_back(each.name);
  refuse("the model has no tensor '{}'.{}", printable(tensor), suggestion(split_output(tensor).first, names));
}

std::string FlatGraph::name_of(Edge edge) const { return format("{}:{}", nodes_[edge.node].name, edge.output); }

FlatGraph FlatGraph::without_cuts() const {
  FlatGraph copy = *this;
  copy.cuts_.clear();
  return copy;
}

Edge FlatGraph::source(Edge edge, bool past_copies) {
  for (int steps = 0; !is_cut(edge); ++steps) {
    const FlatNode& producer = node(edge.node);
    const bool copy = past_copies && (producer.op == "Identity" || producer.op == "ReadVariableOp");
    if (producer.op != kForward && !copy) break;
    if (edge.output >= std::ssize(producer.inputs)) refuse("the model has no tensor '{}'", printable(name_of(edge)));
    if (steps > size()) refuse("the graph has a cycle through node '{}'", printable(producer.name));
    edge = producer.inputs[edge.output];
  }
  return edge;
}

std::vector<int> FlatGraph::needed(const std::vector<Edge>& roots, Follow follow, std::vector<char>& seen) {
  std::vector<int> order;
  std::vector<std::pair<int, bool>> stack;  // a node, and whether all that it needs is done
  const auto push = [&](Edge edge) {
    if (follow == Follow::kData) edge = source(edge);
    if (!is_cut(edge)) stack.emplace_back(edge.node, false);
  };
  std::for_each(roots.rbegin(), roots.rend(), push);
  while (!stack.empty()) {
    const auto [id, ready] = stack.back();
    stack.pop_back();
    const FlatNode& current = node(id);
    seen.resize(nodes_.size(), kNew);
    if (ready) {
      seen[id] = kDone;
      order.push_back(id);
    } else if (seen[id] == kOpen) {
      refuse("the graph has a cycle through node '{}'", printable(current.name));
    } else if (seen[id] == kNew) {
      seen[id] = kOpen;
      stack.emplace_back(id, true);
      if (current.op.ends_with("NextIteration")) continue;  // the back edge of a TensorFlow 1 loop
      if (follow == Follow::kDataAndControl) {
        for (const int control : current.controls) push({control, 0});
      }
      std::for_each(current.inputs.rbegin(), current.inputs.rend(), push);
    }
  }
  return order;
}

std::vector<int> FlatGraph::needed(const std::vector<Edge>& roots, Follow follow) {
  std::vector<char> seen;
  return needed(roots, follow, seen);
}

}  // namespace kiln::tensorflow
