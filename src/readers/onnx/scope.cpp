#include "readers/onnx/scope.hpp"

#include "readers/onnx/custom.hpp"
#include "readers/onnx/fork.hpp"
#include "readers/onnx/ops/packed.hpp"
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

constexpr std::string_view kFallbackRemedy = ". In Python, fallback=\"onnxruntime\" leaves such a node to ONNX Runtime";

}  // namespace

void refuse_form(std::string_view what) { refuse("{}{}", what, kFallbackRemedy); }

bool is_refused_form(const ValueError& error) { return std::string_view(error.what()).ends_with(kFallbackRemedy); }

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
  scope.assumptions_ = assumptions_;
  scope.open_forks_ = open_forks_;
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
  const bool is_codes =
      size_of(data.dtype()) == 1 && is_integer(data.dtype()) && data.size() > 1 && import_->weight_codes.contains(name);
  if (data.size() == 0 || !(is_float(data.dtype()) || is_codes)) return builder_->literal(data);
  std::string& unique = import_->weight_names[stored.proto.encoded().data()];
  if (unique.empty()) {
    unique = prefix_ + std::string(name);
    while (!import_->taken_names.insert(unique).second) unique += format("#{}", import_->taken_names.size());
  }
  if (data.size() > 1 && !is_codes) return builder_->weight(unique, data);
  const Value value = is_codes ? param_without_copy(*builder_, unique, data) : builder_->literal(data);
  builder_->name(value, unique);
  return value;
}

void Scope::take_as_weights(Items& inputs) {
  for (Item& input : inputs) {
    const Value value = input.tensor;
    if (value && value.scalar() && value.rank() > 0 && is_float(value.dtype()) && !value.name().empty()) {
      input = builder_->weight(value.name(), *value.constant());
    }
  }
}

std::optional<bool> Scope::settled(const Dim& condition) const {
  if (condition.is_constant()) return condition != 0;
  for (const auto& [assumed, truth] : assumptions_) {
    if (assumed == condition) return truth;
    if (assumed == 1 - condition) return !truth;
  }
  return std::nullopt;
}

bool Scope::decide(const Dim& condition) const {
  if (const std::optional<bool> truth = settled(condition)) return *truth;
  throw Undecided{condition};  // NOLINT(hicpp-exception-baseclass): no handler of errors may take it.
}

Items Scope::run(const std::vector<const NodeDef*>& nodes, const Names& outputs) {
  for (std::size_t position = 0; position < nodes.size();) position = step({nodes, outputs}, position);
  Items results;
  for (const std::string_view name : outputs) results.push_back(find(name));
  return results;
}

std::size_t Scope::step(const Schedule& schedule, std::size_t position) {
  const NodeDef& node = *schedule.nodes[position];
  if (++import_->nodes_read > kMaxNodes) refuse("the model expands to more than {} nodes", kMaxNodes);
  if (depth_ == 0 && position % 256 == 0) {
    const double fraction = static_cast<double>(position) / static_cast<double>(schedule.nodes.size());
    import_->context.reporter.progress("read", fraction);
  }
  Items results;
  try {
    results = with_context([&] { return node.describe(); }, [&] { return translate(node); });
  } catch (const Undecided& open) {
    return Fork(*this, schedule, position, open).run();
  }
  for (std::size_t i = 0; i < node.outputs.size() && i < results.size(); ++i) {
    const std::string_view name = node.outputs[i];
    // A name that is bound already is where the user cut the graph.
    if (name.empty() || (depth_ == 0 && items_.contains(name))) continue;
    items_[name] = results[i];
    if (results[i].tensor) builder_->name(results[i].tensor, prefix_ + std::string(name));
  }
  return position + 1;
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
  // ONNX Runtime seeds a node by its place in the graph, so each one that it ran alone would draw the same numbers.
  const bool draws = source.op.starts_with("Random") || source.op == "Bernoulli" || source.op == "Multinomial";
  if (rule == nullptr || (is_left && (!draws || call.has("seed")))) return add_custom_node(call, *opsets_);
  try {
    return rule->apply(call);
  } catch (const ValueError& error) {
    // A fork learns from operands that do not fit which of its sides to drop.
    if (!is_custom(import_->context, node) || (open_forks_ > 0 && !is_refused_form(error))) throw;
    std::string_view cause = error.what();
    if (is_refused_form(error)) cause.remove_suffix(kFallbackRemedy.size());
    import_->context.reporter.warn(format("{} is left to a custom op or the fallback: {}", node.describe(), cause));
    return add_custom_node(call, *opsets_);
  }
}

Items Scope::run_body(const Items& arguments) {
  if (arguments.size() != graph_->inputs.size()) {
    refuse("its body takes {} inputs, but is given {}", graph_->inputs.size(), arguments.size());
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) bind(graph_->inputs[i], arguments[i]);
  given_sizes_.add(values_in(arguments));
  return run(schedule(*graph_, graph_->outputs), graph_->outputs);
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
  scope.given_sizes_.add(values_in(captured));
  const Items results = scope.run_body(arguments);
  into.set_sources({{prefix_ + std::string(owner.name), owner.op}});
  return results;
}

}  // namespace kiln::onnx
