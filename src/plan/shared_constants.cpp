#include "plan/shared_constants.hpp"

#include <algorithm>

namespace kiln {
namespace {

/// Kernels read through views and conversions, so their users count as the constant's own.
bool is_read_once(const Graph& graph, Value value) {
  for (const Node* user = graph.only_user(value); user; user = graph.only_user(user->output())) {
    if (graph.users(value).size() > 1) return false;
    const auto is_constant = [&](Value operand) { return operand == value || operand.constant(); };
    if (user->results.size() != 1 || !std::ranges::all_of(user->inputs, is_constant)) return true;
    value = user->output();
  }
  return false;
}

}  // namespace

void SharedConstants::add(const Graph& graph) {
  for (const Node* node : graph.nodes()) {
    for (const auto& subgraph : subgraphs_of(node->op)) add(*subgraph);
    const auto* constant = node->op.as<op::Constant>();
    if (!constant) continue;
    const void* data = constant->data.data();
    if (!seen_.insert(data).second || !is_read_once(graph, node->output())) shared_.insert(data);
  }
}

}  // namespace kiln
