#include "readers/tensorflow/converter.hpp"

#include <algorithm>

#include "readers/subgraphs.hpp"
#include "readers/tensorflow/assertions.hpp"
#include "readers/tensorflow/custom.hpp"
#include "readers/tensorflow/ops_lists.hpp"
#include "readers/tensorflow/prune.hpp"

namespace kiln::tensorflow {
namespace {

constexpr int kMaxControlFlowDepth = 16;

const std::map<std::string_view, const OpRule*>& all_rules() {
  static const auto rules = [] {
    std::map<std::string_view, const OpRule*> by_name;
    for (const auto table : {control_rules(), convolution_rules(), elementwise_rules(), image_rules(), indexing_rules(),
                             list_rules(), network_rules(), quantization_rules(), shape_rules()}) {
      for (const OpRule& rule : table) by_name[rule.op] = &rule;
    }
    return by_name;
  }();
  return rules;
}

}  // namespace

const OpRule* find_rule(std::string_view op) {
  const auto found = all_rules().find(op);
  return found == all_rules().end() ? nullptr : found->second;
}

std::vector<std::string> rule_names() {
  std::vector<std::string> names;
  for (const auto& entry : all_rules()) {
    if (entry.first != kKeepAll) names.emplace_back(entry.first);
  }
  return names;
}

Value Call::in(std::size_t index) const {
  if (index >= inputs.size()) refuse("it has {} inputs, which is too few", inputs.size());
  return inputs[index];
}

Tensor Call::constant(std::size_t index) const {
  if (auto known = b.known_value(in(index))) return *std::move(known);
  refuse("its input '{}' must be a constant; pin it with 'constants'",
         printable(converter.graph().name_of(node.inputs[index])));
}

std::int64_t Call::integer(std::size_t index) const {
  const Ints values = ints(index);
  if (values.size() != 1) refuse("input {} must be one number, not {}", index, values.size());
  return values[0];
}

Shape Call::dims(std::size_t index, std::int64_t min) const { return b.dims(in(index), min); }

Shape Call::exact_dims(std::size_t index, std::size_t count, std::int64_t min) const {
  Shape values = dims(index, min);
  if (values.size() != count) refuse("input {} must hold {} numbers, not {}", index, count, values.size());
  return values;
}

std::optional<Call> Call::producer(std::size_t index) const {
  const Edge edge = converter.graph().source(node.inputs.at(index), true);
  if (converter.is_fed(edge) || converter.is_fed(converter.graph().source(node.inputs[index]))) return {};
  return converter.call(edge.node);
}

Value Call::several(std::vector<Value> values) {
  results = std::move(values);
  return {};
}

Value Converter::built(Edge edge) {
  edge = graph_->source(edge);
  if (is_fed(edge)) {
    if (!fed_.contains(edge)) refuse("'{}' has no value", printable(graph_->name_of(edge)));
    return fed_[edge];
  }
  if (edge.node >= std::ssize(values_) || edge.output >= std::ssize(values_[edge.node])) {
    const FlatNode& node = graph_->node(edge.node);
    refuse("output {} of node '{}' ({}) is missing or not supported", edge.output, printable(node.name),
           printable(node.op));
  }
  return values_[edge.node][edge.output];
}

Call Converter::call(int id) {
  const FlatNode& node = graph_->node(id);
  Call result{*this, *builder_, node, *node.def, {}};
  for (const Edge input : node.inputs) result.inputs.push_back(built(input));
  return result;
}

void Converter::convert(int id) {
  model_->count_built_node();
  const FlatNode& node = graph_->node(id);
  const auto where = [&] { return format("node '{}' ({})", printable(node.name), printable(node.op)); };
  std::vector<Value> results = with_context(where, [&] {
    const OpRule* rule = find_rule(node.op);
    if (rule == nullptr && !model_->is_custom(node.op)) refuse("the op is not supported");
    Call current = call(id);
    builder_->set_sources({{node.name, std::string(node.op)}});
    if (rule == nullptr) return add_custom_node(current);
    current.variant = rule->variant;
    const Value only = rule->convert(current);
    return only ? std::vector{only} : current.results;
  });
  for (int output = 0; output < std::ssize(results); ++output) {
    builder_->name(results[output], graph_->name_of({id, output}));
  }
  values_.resize(graph_->size());
  values_[id] = std::move(results);
}

Value Converter::value(Edge edge) {
  for (const int id : graph_->needed({edge}, FlatGraph::Follow::kData, seen_)) convert(id);
  return built(edge);
}

std::vector<Value> Converter::call_function(std::string_view name, const std::string& prefix, Builder& builder,
                                            const std::vector<Value>& arguments) {
  const Body& body = model_->graph().function(name);
  if (body.arguments.size() != arguments.size()) {
    refuse("it passes {} arguments to a function of {}", arguments.size(), body.arguments.size());
  }
  FlatGraph graph(model_->graph(), body, prefix);
  return call_part(graph, graph.arguments(), graph.results(), builder, arguments);
}

std::vector<Value> Converter::call_part(FlatGraph& graph, const std::vector<Edge>& arguments,
                                        const std::vector<Edge>& results, Builder& builder,
                                        const std::vector<Value>& values) {
  Converter converter = nested(graph, builder);
  const Pruned nodes = prune(*model_, graph, results, {}, builder);
  for (std::size_t i = 0; i < arguments.size(); ++i) converter.feed(arguments[i], values[i]);
  std::vector<Value> built_results;
  for (const Edge result : results) built_results.push_back(converter.value(result));
  // A loop drops the variables that its body only hands on, and a constant must stay one.
  auto checked = std::ranges::find_if(built_results, [&](Value result) {
    return is_passed(result) && result.dtype() != kUnfilledList && std::ranges::count(values, result) == 0;
  });
  if (checked == built_results.end()) checked = built_results.begin();
  if (checked != built_results.end()) *checked = after_assertions(converter, builder, nodes.run, *checked);
  return built_results;
}

std::vector<Value> Converter::call_branch(const Merges& merges, bool taken, Builder& builder,
                                          const std::vector<Value>& values) {
  Converter converter = nested(*graph_, builder);
  converter.seen_.resize(graph_->size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Edge edge = graph_->source(merges.captured[i]);
    converter.feed(edge, values[i]);
    if (!graph_->is_cut(edge)) converter.seen_[edge.node] = FlatGraph::kDone;
  }
  std::vector<Value> results;
  for (const Edge result : merges.results[taken]) results.push_back(converter.value(result));
  return results;
}

Converter Converter::nested(FlatGraph& graph, Builder& builder) const {
  if (depth_ >= kMaxControlFlowDepth) refuse("If and While nest deeper than {}", kMaxControlFlowDepth);
  Converter converter(*model_, graph, builder);
  converter.depth_ = depth_ + 1;
  return converter;
}

}  // namespace kiln::tensorflow
