#include "readers/onnx/ops/rules.hpp"

#include <map>

namespace kiln::onnx {
namespace {

const std::map<std::string_view, OpRule>& rule_table() {
  static const auto table = [] {
    std::map<std::string_view, OpRule> rules;
    for (const auto family : {attention_rules,
                              control_rules,
                              elementwise_rules,
                              indexing_rules,
                              linear_attention_rules,
                              loop_rules,
                              microsoft_rules,
                              group_query_attention_rules,
                              ml_rules,
                              norm_rules,
                              product_rules,
                              quantized_rules,
                              random_rules,
                              recurrent_rules,
                              reduction_rules,
                              sampling_rules,
                              sequence_rules,
                              shape_rules,
                              signal_rules,
                              tensorrt_rules,
                              window_rules}) {
      for (const OpRule& rule : family()) rules.emplace(rule.op(), rule);
    }
    return rules;
  }();
  return table;
}

}  // namespace

Items OpRule::apply(const Call& call) const {
  for (const Attribute& attribute : call.attributes()) {
    // Tools keep notes under names that start with "_", and consumed_inputs was a hint about memory.
    if (attribute.name.starts_with('_') || attribute.name == "consumed_inputs") continue;
    if (format(" {} ", attributes_).find(format(" {} ", attribute.name)) == std::string::npos) {
      refuse_form(format("the attribute '{}' is not supported", printable(attribute.name)));
    }
  }
  Builder& builder = call.scope().builder();
  const Items results = one_ != nullptr ? Items{one_(builder, call)} : many_(builder, call);
  for (std::size_t i = results.size(); i < call.node().outputs.size(); ++i) {
    if (call.wants(i))
      refuse_form(format("its output {} ('{}') is not supported", i, printable(call.node().outputs[i])));
  }
  return results;
}

const OpRule* find_rule(std::string_view op) {
  // TensorRT finds a plugin by its name alone, so files give them all kinds of domains.
  const auto found = rule_table().find(op.ends_with("_TRT") ? op.substr(op.rfind('.') + 1) : op);
  return found == rule_table().end() ? nullptr : &found->second;
}

std::vector<std::string> rule_names() {
  std::vector<std::string> names;
  for (const auto& [name, rule] : rule_table()) names.emplace_back(name);
  return names;
}

}  // namespace kiln::onnx
