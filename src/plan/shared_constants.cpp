#include "plan/shared_constants.hpp"

#include <algorithm>
#include <iterator>

#include "ir/packed_weights.hpp"
#include "support/numeric.hpp"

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

/// Kernels that decode a matrix of narrow weights, such as a tied table and head, all read one copy of it.
bool is_only_decoded(const Graph& graph, Value value) {
  const auto decodes = [&](const Node* user) {
    if (user->op.is<op::Unpack>()) return is_packed_weight(user->output());
    if (!user->op.is<op::Cast>() || !is_half(value.dtype()) || graph.is_output(user->output())) return false;
    return std::ranges::all_of(graph.users(user->output()),
                               [&](const Node* reader) { return matrix_read_by_rows(*reader) == user->output(); });
  };
  return !graph.is_output(value) && std::ranges::all_of(graph.users(value), decodes);
}

}  // namespace

bool SharedConstants::contains(const Tensor& tensor) const {
  const auto after = shared_.upper_bound(tensor.as<std::byte>());
  return after != shared_.begin() && tensor.as<std::byte>() < std::prev(after)->second;
}

void SharedConstants::add(const Graph& graph) {
  for (const Node* node : graph.nodes()) {
    for (const auto& subgraph : subgraphs_of(node->op)) add(*subgraph);
    const auto* constant = node->op.as<op::Constant>();
    if (!constant) continue;
    const std::byte* data = constant->data.as<std::byte>();
    const bool is_decoded = is_only_decoded(graph, node->output());
    const bool is_shared =
        seen_.contains(data) || (!is_decoded && (decoded_.contains(data) || !is_read_once(graph, node->output())));
    (is_decoded ? decoded_ : seen_).insert(data);
    if (is_shared) shared_[data] = std::max(shared_[data], data + constant->data.bytes());
  }
}

}  // namespace kiln
