#include "readers/tensorflow/variable_writes.hpp"

#include <algorithm>

namespace kiln::tensorflow {
namespace {

bool writes_variable(std::string_view op) {
  for (const std::string_view start : {"Assign", "Apply", "ResourceApply", "ResourceScatter", "ResourceSparseApply",
                                       "ResourceStridedSliceAssign", "StridedSliceAssign", "Scatter", "CountUpTo"}) {
    if (op.starts_with(start)) return op != "ScatterNd";
  }
  return false;
}

}  // namespace

std::set<std::size_t> VariableWrites::written_inputs(const NodeDef& node, std::string_view idle_branch, int depth) {
  if (writes_variable(node.op)) return {0};
  std::set<std::size_t> inputs;
  const auto include = [&](std::string_view name, std::size_t first_argument) {
    const auto callee = library_.functions.find(name);
    if (callee == library_.functions.end() || depth > kMaxCallDepth) return;
    for (const std::size_t argument : written_arguments(callee->second, depth))
      inputs.insert(first_argument + argument);
  };
  include(node.op, 0);
  for (const std::string_view attribute : {"f", "cond", "body"}) include(node.function(attribute), 0);
  for (const std::string_view attribute : {"then_branch", "else_branch"}) {
    if (attribute != idle_branch) include(node.function(attribute), 1);
  }
  for (const Message& branch : node.attribute("branches").message(1).messages(9)) include(branch.text(1), 1);
  return inputs;
}

const std::set<std::size_t>& VariableWrites::written_arguments(const Body& function, int depth) {
  const auto [entry, is_new] = known_.try_emplace(&function);
  if (!is_new) return entry->second;
  std::set<std::size_t> arguments;
  for (const NodeDef& node : function.nodes) {
    for (const std::size_t input : written_inputs(node, {}, depth + 1)) {
      if (input >= node.inputs.size()) continue;
      const auto argument = std::ranges::find(function.arguments, node.inputs[input]);
      if (argument != function.arguments.end()) arguments.insert(argument - function.arguments.begin());
    }
  }
  return entry->second = std::move(arguments);
}

}  // namespace kiln::tensorflow
