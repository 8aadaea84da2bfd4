#include "readers/onnx/scope.hpp"

#include "readers/onnx/custom.hpp"
#include "readers/onnx/ops/rules.hpp"
#include "support/format.hpp"
#include "support/pattern.hpp"

namespace kiln::onnx {
namespace {

bool is_trained_layer(const NodeDef& node, const Items& inputs) {
  constexpr std::string_view kLayers[] = {"BatchNormalization",    "Conv",   "ConvTranspose", "Gemm",
                                          "InstanceNormalization", "MatMul", "PRelu"};
  const auto is_product = [](const Item& input) { return input.tensor && input.tensor.as<op::MatMul>(); };
  return std::ranges::count(kLayers, node.op) > 0 || (node.op == "Add" && std::ranges::any_of(inputs, is_product));
}

}  // namespace

Item Item::sequence_of(std::vector<Value> values) {
  Item item;
  item.sequence = std::move(values);
  return item;
}

Scope::Scope(Import& import, Builder& builder)
    : import_(&import), builder_(&builder), graph_(&import.model.graph), opsets_(&import.model.opsets) {}

Scope Scope::child(const GraphDef& graph, Builder& into) const {
  if (depth_ >= kMaxNesting) refuse("subgraphs and functions nest more than {} deep", kMaxNesting);
  Scope scope(*import_, into);
  scope.graph_ = &graph;
  scope.opsets_ = opsets_;
  scope.depth_ = depth_ + 1;
  scope.prefix_ = prefix_;
  scope.parameters_ = parameters_;
  return scope;
}

Item Scope::find(std::string_view name) {
  if (name.empty()) return {};
  if (const auto found = items_.find(name); found != items_.end()) return found->second;
  const auto stored = graph_->initializers.find(name);
  if (stored == graph_->initializers.end()) refuse("nothing produces the tensor '{}'", printable(name));
  return items_[name] = constant(name, stored->second);
}

std::optional<DeclaredInput> Scope::declared(std::string_view name) const {
  const auto type = graph_->types.find(name);
  if (type == graph_->types.end() || type->second.message(1).integer(1) == 0) return std::nullopt;
  return parse_type(name, type->second);
}

Value Scope::constant(std::string_view name, const Initializer& stored) {
  const auto& given = import_->context.config.param_arrays;
  const auto in_memory = graph_ == &import_->model.graph ? given.find(std::string(name)) : given.end();
  const Tensor data = with_context([&] { return format("tensor '{}'", printable(name)); },
                                   [&] {
                                     return in_memory == given.end() ? import_->tensors.read(stored)
                                                                     : in_place_of(stored, in_memory->second);
                                   });
  if (data.size() == 0 || !is_float(data.dtype())) return builder_->literal(data);
  std::string& unique = import_->weight_names[stored.proto.encoded().data()];
  if (unique.empty()) {
    unique = prefix_ + std::string(name);
    while (!import_->taken_names.insert(unique).second) unique += format("#{}", import_->taken_names.size());
  }
  if (data.size() > 1) return builder_->weight(unique, data);
  const Value number = builder_->literal(data);
  builder_->name(number, unique);
  return number;
}

void Scope::take_as_weights(Items& inputs) {
  for (Item& input : inputs) {
    const Value value = input.tensor;
    if (value && value.scalar() && value.rank() > 0 && is_float(value.dtype()) && !value.name().empty()) {
      input = builder_->weight(value.name(), *value.constant());
    }
  }
}

void Scope::run(const std::vector<const NodeDef*>& nodes) {
  for (std::size_t done = 0; done < nodes.size(); ++done) {
    const NodeDef& node = *nodes[done];
    if (++import_->nodes_read > kMaxNodes) refuse("the model expands to more than {} nodes", kMaxNodes);
    if (depth_ == 0 && done % 256 == 0) {
      import_->context.reporter.progress("read", static_cast<double>(done) / static_cast<double>(nodes.size()));
    }
    const Items results =
        with_context([&] { return format("node '{}' ({})", printable(node.name), printable(node.op)); },
                     [&] { return translate(node); });
    for (std::size_t i = 0; i < node.outputs.size() && i < results.size(); ++i) {
      const std::string_view name = node.outputs[i];
      // A name that is bound already is where the user cut the graph.
      if (name.empty() || (depth_ == 0 && items_.contains(name))) continue;
      items_[name] = results[i];
      if (results[i].tensor) builder_->name(results[i].tensor, prefix_ + std::string(name));
    }
  }
}

std::vector<Attribute> Scope::resolve_attributes(const NodeDef& node) const {
  std::vector<Attribute> attributes;
  for (const Attribute& attribute : node.attributes) {
    const Attribute* value =
        attribute.reference.empty() ? &attribute : find_attribute(parameters_, attribute.reference);
    if (value != nullptr) attributes.push_back({attribute.name, {}, value->proto, value->graph});
  }
  return attributes;
}

Items Scope::translate(const NodeDef& node) {
  builder_->set_sources({});
  Items inputs;
  for (const std::string_view name : node.inputs) inputs.push_back(find(name));
  if (is_trained_layer(node, inputs)) take_as_weights(inputs);
  const OpRule* rule = find_rule(node.op);
  const FunctionDef* function = import_->model.function_for(node);
  if (function != nullptr && (rule == nullptr || !node.domain.empty())) {
    return call_function(node, *function, std::move(inputs), resolve_attributes(node));
  }
  const auto opset = opsets_->find(node.domain);
  if (opset == opsets_->end() && node.domain.empty()) refuse("the model imports no opset for this op");
  const SourceNode source{prefix_ + std::string(node.name), node.op.substr(node.op.rfind('.') + 1)};
  builder_->set_sources({source});
  const Call call(*this, node, opset == opsets_->end() ? 1 : opset->second, std::move(inputs),
                  resolve_attributes(node));
  const Config& config = import_->context.config;
  const bool is_left = config.fallback == "onnxruntime" && names_node(config.exclude, source.name, source.op);
  if (rule == nullptr || is_left) return add_custom_node(call, *opsets_);
  try {
    return rule->apply(call);
  } catch (const ValueError& error) {
    if (!is_custom(import_->context, node)) throw;
    import_->context.reporter.warn(format("node '{}' ({}) is left to a custom op or the fallback: {}",
                                          printable(node.name), printable(node.op), error.what()));
    return add_custom_node(call, *opsets_);
  }
}

Items Scope::run_body(const Items& arguments) {
  if (arguments.size() != graph_->inputs.size()) {
    refuse("its body takes {} inputs, but is given {}", graph_->inputs.size(), arguments.size());
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) bind(graph_->inputs[i], arguments[i]);
  run(schedule(*graph_, graph_->outputs));
  Items results;
  for (const std::string_view name : graph_->outputs) results.push_back(find(name));
  return results;
}

Items Scope::call_function(const NodeDef& node, const FunctionDef& function, Items arguments,
                           std::vector<Attribute> attributes) const {
  Scope scope = child(function.body, *builder_);
  scope.opsets_ = &function.opsets;
  scope.prefix_ += format("{}/", node.name);
  scope.parameters_ = std::move(attributes);
  scope.parameters_.insert(scope.parameters_.end(), function.defaults.begin(), function.defaults.end());
  if (arguments.size() < function.body.inputs.size()) arguments.resize(function.body.inputs.size());
  return scope.run_body(arguments);
}

Items Scope::run_subgraph(const NodeDef& owner, const GraphDef& graph, Builder& into, const Items& arguments,
                          const Items& captured) const {
  Scope scope = child(graph, into);
  for (std::size_t i = 0; i < captured.size(); ++i) {
    if (!graph.initializers.contains(owner.captures[i])) scope.bind(owner.captures[i], captured[i]);
  }
  const Items results = scope.run_body(arguments);
  into.set_sources({{prefix_ + std::string(owner.name), owner.op}});
  return results;
}

}  // namespace kiln::onnx
