#include "ir/graph.hpp"

#include "ir/compose.hpp"
#include "support/format.hpp"

namespace kiln {

const Dim& Value::dim(std::int64_t axis) const {
  return shape()[static_cast<std::size_t>(normalize_axis(axis, rank()))];
}

const std::string& Value::name() const { return node_->results[static_cast<std::size_t>(index_)].name; }

Value Value::input(std::size_t index) const { return node_->inputs.at(index); }

std::vector<DType> dtypes_of(std::span<const Value> values) {
  std::vector<DType> dtypes;
  for (const Value value : values) dtypes.push_back(value.dtype());
  return dtypes;
}

const Tensor* Value::constant() const {
  const auto* constant = as<op::Constant>();
  return constant ? &constant->data : nullptr;
}

bool Value::is_weight() const { return constant() && as<op::Constant>()->recipe; }

std::optional<double> Value::scalar() const {
  if (!constant() || is_weight() || constant()->size() != 1) return std::nullopt;
  return constant()->to_doubles()[0];
}

std::vector<Value> Node::outputs() const {
  std::vector<Value> values;
  for (int i = 0; i < std::ssize(results); ++i) values.push_back(output(i));
  return values;
}

std::string Node::describe() const {
  if (sources.empty()) return format("a {} node", op.name());
  return format("node '{}' ({})", printable(sources[0].name), printable(sources[0].op));
}

bool Guard::holds(std::int64_t a_value, std::int64_t b_value) const {
  if (relation == Relation::kLessEqual) return a_value <= b_value;
  return a_value == b_value || (relation == Relation::kEqualOrOne && a_value == 1);
}

Graph::Graph() = default;
Graph::Graph(Graph&& other) noexcept = default;
Graph& Graph::operator=(Graph&& other) noexcept = default;
Graph::~Graph() = default;

const Node* Graph::only_user(Value value) const {
  const auto readers = users(value);
  // Users are in order, so a node that reads the value twice is both first and last.
  return !is_output(value) && !readers.empty() && readers.front() == readers.back() ? readers.front() : nullptr;
}

std::string to_string(const Node& node) {
  std::vector<std::string> results, operands, names;
  for (const Value value : node.outputs()) {
    results.push_back(format("%{}: {}", value.id(), to_string(value.type())));
    if (!value.name().empty()) names.push_back(printable(value.name()));
  }
  for (const Value value : node.inputs) operands.push_back(format("%{}", value.id()));
  return format("{} = {}({}){}{}\n", join(results), node.op.is<op::Input>() ? "Input" : to_string(node.op),
                join(operands), names.empty() ? "" : "  # ", join(names));
}

std::string to_string(const Graph& graph) {
  return to_string(graph, [](const Node& node) { return to_string(node); });
}

std::string to_string(const Graph& graph, const std::function<std::string(const Node&)>& node_text) {
  std::string text;
  for (const Node* node : graph.nodes()) text += node_text(*node);
  for (const Guard& guard : graph.guards()) {
    text += format("guard {}({}, {})\n", to_string(guard.relation), to_string(guard.a), to_string(guard.b));
  }
  for (const Port& port : graph.outputs()) text += format("output {} = %{}\n", printable(port.name), port.value.id());
  return text;
}

}  // namespace kiln
