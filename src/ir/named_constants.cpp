#include "ir/named_constants.hpp"

#include <set>

#include "ir/size_arithmetic.hpp"
#include "support/hash.hpp"

namespace kiln {

std::map<std::string, Tensor> named_constants(const Graph& graph, ConstantKinds kinds) {
  std::map<std::string, Tensor> arrays;
  std::set<std::string> unused;
  for (const Node* node : graph.nodes()) {
    for (const auto& subgraph : subgraphs_of(node->op)) arrays.merge(named_constants(*subgraph, kinds));
    const auto* constant = node->op.as<op::Constant>();
    if (!constant) continue;
    const Tensor& data = constant->data;
    const bool holds_sizes =
        !is_float(data.dtype()) && size_of(data.dtype()) >= 4 && data.size() <= kMostTrackedElements;
    if (constant->recipe && !constant->recipe->param.empty()) {
      // A reader may have made a Param of a literal, and left that unused.
      if (unused.contains(constant->recipe->param)) arrays.erase(constant->recipe->param);
      if (kinds == ConstantKinds::kAll) arrays.emplace(constant->recipe->param, data);
    } else if (!constant->recipe && !holds_sizes && !node->output().name().empty()) {
      arrays.emplace(node->output().name(), data);
      if (graph.users(node->output()).empty()) unused.insert(node->output().name());
    }
  }
  return arrays;
}

std::uint64_t fingerprint_of(const Tensor& weight) {
  const Tensor values = weight.cast(DType::kFloat32);
  return checksum({values.as<char>(), values.bytes()});
}

}  // namespace kiln
