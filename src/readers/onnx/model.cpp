#include "readers/onnx/model.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "support/format.hpp"

namespace kiln::onnx {
namespace {

// Field numbers, from onnx.proto.
enum ModelField { kIrVersion = 1, kModelGraph = 7, kModelOpsets = 8, kModelFunctions = 25 };
enum GraphField { kNodes = 1, kInitializers = 5, kInputs = 11, kOutputs = 12, kValueInfos = 13, kSparse = 15 };
enum NodeField { kNodeInputs = 1, kNodeOutputs, kNodeName, kOpType, kNodeAttributes, kDomain = 7, kOverload };
enum AttributeField { kAttributeName = 1, kAttributeGraph = 6, kAttributeReference = 21 };
enum FunctionField {
  kFunctionName = 1,
  kFunctionInputs = 4,
  kFunctionOutputs = 5,
  kFunctionNodes = 7,
  kFunctionOpsets = 9,
  kFunctionDomain = 10,
  kFunctionDefaults = 11,
  kFunctionOverload = 13
};
constexpr int kTensorName = 8;

std::string_view plain_domain(std::string_view domain) { return domain == "ai.onnx" ? std::string_view() : domain; }

std::string qualified(std::string_view domain, std::string_view op) {
  return plain_domain(domain).empty() ? std::string(op) : format("{}.{}", domain, op);
}

Opsets parse_opsets(const std::vector<Message>& imports) {
  Opsets opsets;
  for (const Message& each : imports) {
    opsets[plain_domain(each.text(1))] = static_cast<int>(std::clamp<std::int64_t>(each.integer(2), 0, 1'000'000));
  }
  return opsets;
}

void add_free_names(const GraphDef& graph, Names& free) {
  std::unordered_set<std::string_view> seen(graph.inputs.begin(), graph.inputs.end());
  seen.insert(free.begin(), free.end());
  for (const NodeDef& node : graph.nodes) seen.insert(node.outputs.begin(), node.outputs.end());
  const auto use = [&](const Names& names) {
    for (const std::string_view name : names) {
      if (!name.empty() && !graph.initializers.contains(name) && seen.insert(name).second) free.push_back(name);
    }
  };
  for (const NodeDef& node : graph.nodes) {
    use(node.inputs);
    use(node.captures);
  }
  use(graph.outputs);
}

GraphDef parse_graph(const Message& proto, int depth);

std::vector<Attribute> parse_attributes(const std::vector<Message>& protos, int depth) {
  std::vector<Attribute> attributes;
  for (const Message& proto : protos) {
    attributes.push_back({proto.text(kAttributeName), proto.text(kAttributeReference), proto, nullptr});
    if (proto.has(kAttributeGraph)) {
      attributes.back().graph = std::make_shared<GraphDef>(parse_graph(proto.message(kAttributeGraph), depth + 1));
    }
  }
  return attributes;
}

std::vector<NodeDef> parse_nodes(const std::vector<Message>& protos, int depth) {
  if (std::ssize(protos) > kMaxNodes) refuse("a graph has {} nodes; the limit is {}", protos.size(), kMaxNodes);
  std::vector<NodeDef> nodes(protos.size());
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    NodeDef& node = nodes[i];
    node.proto = protos[i];
    node.domain = plain_domain(node.proto.text(kDomain));
    node.op = qualified(node.domain, node.proto.text(kOpType));
    node.overload = node.proto.text(kOverload);
    node.inputs = node.proto.texts(kNodeInputs);
    node.outputs = node.proto.texts(kNodeOutputs);
    node.name = node.proto.text(kNodeName);
    for (const std::string_view output : node.outputs) {
      if (node.name.empty()) node.name = output;
    }
    node.attributes = parse_attributes(node.proto.messages(kNodeAttributes), depth);
    for (const Attribute& attribute : node.attributes) {
      if (attribute.graph) add_free_names(*attribute.graph, node.captures);
    }
  }
  return nodes;
}

GraphDef parse_graph(const Message& proto, int depth) {
  if (depth > kMaxNesting) refuse("subgraphs nest more than {} deep", kMaxNesting);
  GraphDef graph;
  graph.nodes = parse_nodes(proto.messages(kNodes), depth);
  for (const Message& tensor : proto.messages(kInitializers)) graph.initializers[tensor.text(kTensorName)] = {tensor};
  for (const Message& sparse : proto.messages(kSparse)) {
    graph.initializers[sparse.message(1).text(kTensorName)] = {sparse, true};
  }
  for (const int field : {kInputs, kOutputs, kValueInfos}) {
    for (const Message& info : proto.messages(field)) {
      if (field != kValueInfos) (field == kInputs ? graph.inputs : graph.outputs).push_back(info.text(1));
      if (info.has(2)) graph.types.emplace(info.text(1), info.message(2));
    }
  }
  return graph;
}

}  // namespace

const Attribute* find_attribute(const std::vector<Attribute>& attributes, std::string_view name) {
  for (const Attribute& attribute : attributes) {
    if (attribute.name == name) return &attribute;
  }
  return nullptr;
}

std::string NodeDef::describe() const { return format("node '{}' ({})", printable(name), printable(op)); }

const FunctionDef* Model::function_for(const NodeDef& node) const {
  const auto found = functions.find({node.op, node.overload});
  return found == functions.end() ? nullptr : &found->second;
}

bool looks_like_model(std::string_view bytes) {
  // A SavedModel starts with a small number too, but has nothing but field 2 after it, and a producer's name is short.
  const std::vector<FieldHead> heads = leading_fields(bytes, 12);
  bool versioned = false, has_more = false;
  for (const FieldHead& head : heads) {
    if (head.number == kIrVersion) {
      if (head.delimited || head.integer == 0 || head.integer > 100) return false;
      versioned = true;
    }
    has_more = has_more || (head.delimited && (head.number == kModelGraph || head.number == kModelOpsets)) ||
               (head.number == 2 && versioned && heads.front().integer > 2);
  }
  return versioned && has_more;
}

Model parse_model(std::string_view bytes) {
  const Message proto(bytes);
  if (!proto.has(kModelGraph)) refuse("the ONNX model has no graph; the file may be truncated");
  Model model{parse_graph(proto.message(kModelGraph), 0), parse_opsets(proto.messages(kModelOpsets)), {}};
  if (model.opsets.empty()) {
    if (proto.integer(kIrVersion) >= 3) refuse("the ONNX model names no opset; the file may be truncated");
    model.opsets[""] = 1;
  }
  for (const Message& each : proto.messages(kModelFunctions)) {
    FunctionDef& function =
        model
            .functions[{qualified(each.text(kFunctionDomain), each.text(kFunctionName)), each.text(kFunctionOverload)}];
    function.body.nodes = parse_nodes(each.messages(kFunctionNodes), 0);
    function.body.inputs = each.texts(kFunctionInputs);
    function.body.outputs = each.texts(kFunctionOutputs);
    function.defaults = parse_attributes(each.messages(kFunctionDefaults), 0);
    function.opsets = parse_opsets(each.messages(kFunctionOpsets));
    function.opsets.insert(model.opsets.begin(), model.opsets.end());
  }
  return model;
}

std::vector<const NodeDef*> schedule(const GraphDef& graph, const Names& wanted, const Names& given) {
  std::unordered_map<std::string_view, std::size_t> producers;
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string_view name : graph.nodes[i].outputs) {
      if (!name.empty() && !producers.emplace(name, i).second) refuse("two nodes produce '{}'", printable(name));
    }
  }
  for (const std::string_view name : given) producers.erase(name);
  const auto add_producers = [&](const Names& names, std::vector<std::size_t>& to) {
    for (const std::string_view name : names) {
      if (const auto found = producers.find(name); found != producers.end()) to.push_back(found->second);
    }
  };

  std::vector<std::vector<std::size_t>> waits_for(graph.nodes.size());
  enum class Mark { kUnused, kNeeded, kOpen, kDone };
  std::vector<Mark> marks(graph.nodes.size(), Mark::kUnused);
  std::vector<std::size_t> stack;
  add_producers(wanted, stack);
  while (!stack.empty()) {
    const std::size_t i = stack.back();
    stack.pop_back();
    if (std::exchange(marks[i], Mark::kNeeded) == Mark::kNeeded) continue;
    add_producers(graph.nodes[i].inputs, waits_for[i]);
    add_producers(graph.nodes[i].captures, waits_for[i]);
    stack.insert(stack.end(), waits_for[i].begin(), waits_for[i].end());
  }

  std::vector<const NodeDef*> order;
  for (std::size_t first = 0; first < marks.size(); ++first) {
    if (marks[first] == Mark::kNeeded) stack.push_back(first);
    while (!stack.empty()) {
      const std::size_t i = stack.back();
      if (waits_for[i].empty()) {
        marks[i] = Mark::kDone;
        order.push_back(&graph.nodes[i]);
        stack.pop_back();
        continue;
      }
      marks[i] = Mark::kOpen;
      const std::size_t next = waits_for[i].back();
      waits_for[i].pop_back();
      if (marks[next] == Mark::kOpen) refuse("the graph has a cycle through node '{}'", printable(graph.nodes[i].name));
      if (marks[next] == Mark::kNeeded) stack.push_back(next);
    }
  }
  return order;
}

}  // namespace kiln::onnx
