// Exporters merge the batch and the heads of a transposed projection, which only a copy could do.
#include <algorithm>

#include "backends/cuda/rewrites/rewrites.hpp"
#include "backends/operand.hpp"
#include "backends/reference/reference.hpp"
#include "passes/axes.hpp"
#include "passes/match.hpp"

namespace kiln::cuda {
namespace {

bool needs_a_copy(Value value) { return value.as<op::Reshape>() && !strided(value.input(0)).reshaped(value.shape()); }

/// A Slice of the first axis alone, which the Reshape before it has kept.
bool is_early_slice(const Node& node) {
  const auto* slice = node.op.as<op::Slice>();
  if (slice == nullptr || !needs_a_copy(node.inputs[0])) return false;
  const Value x = node.inputs[0];
  return x.dim(0) == x.input(0).dim(0) && std::ranges::count(slice->steps, 1) == x.rank() &&
         std::equal(x.shape().begin() + 1, x.shape().end(), slice->sizes.begin() + 1);
}

/// A MatMul of two batches, each of which was on the same two axes before a Reshape.
bool is_merged_product(const Node& node) {
  if (!node.op.is<op::MatMul>() || node.inputs.size() > 2 || std::ranges::none_of(node.inputs, needs_a_copy))
    return false;
  const auto merges_batch = [](Value x) {
    return x.as<op::Reshape>() && x.rank() == 3 && x.input(0).rank() == 4 && x.dim(-1) == x.input(0).dim(-1) &&
           x.dim(-2) == x.input(0).dim(-2);
  };
  if (!std::ranges::all_of(node.inputs, merges_batch)) return false;
  const Shape &left = node.inputs[0].input(0).shape(), &right = node.inputs[1].input(0).shape();
  return left[0] == right[0] && left[1] == right[1];
}

/// A MatMul broadcasts its right operand by itself, and TMA cannot.
Value without_repeated_matrices(Builder& b, Value x) {
  for (const int axis : {0, 1}) {
    if (x.dim(axis).min() > 0 && strided(x).strides[axis] == 0) x = narrow(b, x, axis, 0, 1);
  }
  return x;
}

}  // namespace

std::optional<Graph> untangle_views(const Graph& graph) {
  const auto is_tangled = [](const Node* node) { return is_early_slice(*node) || is_merged_product(*node); };
  if (std::ranges::none_of(graph.nodes(), is_tangled)) return std::nullopt;
  return rewrite(graph, reference::evaluate, [](Rewriter& rewriter, const Node& node) -> Replacement {
    Builder& b = rewriter.builder();
    const auto unmerged = [&](std::size_t input) { return rewriter[node.inputs[input].input(0)]; };
    Value result;
    if (is_early_slice(node)) {
      result = narrow(b, unmerged(0), 0, node.op.as<op::Slice>()->starts[0], node.output().dim(0));
    } else if (is_merged_product(node)) {
      result = b.add(node.op, {unmerged(0), without_repeated_matrices(b, unmerged(1))});
    } else if (node.op.is<op::Reshape>()) {
      result = rewriter[node.inputs[0]];
    }
    return replace_with(result ? merged_reshape(b, result, node.output().shape()) : result);
  });
}

}  // namespace kiln::cuda
