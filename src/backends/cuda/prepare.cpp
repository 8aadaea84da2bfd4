#include "backends/cuda/prepare.hpp"

#include <algorithm>

#include "backends/reference/reference.hpp"
#include "ir/rewrite.hpp"
#include "passes/axes.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

bool needs_turning(const Node* node) {
  constexpr std::int64_t kWorthAKernel = 32;
  const auto* matmul = node->op.as<op::MatMul>();
  if (!matmul || matmul->transpose_b || !is_quantized_type(node->inputs[1].dtype())) return false;
  const Value left = node->inputs[0], right = node->inputs[1];
  // The kernels pack one matrix of weights themselves.
  if (right.constant() && product(right.shape()) == right.dim(-2) * right.dim(-1)) return false;
  return std::min({left.dim(-2).max(), right.dim(-2).max(), right.dim(-1).max()}) >= kWorthAKernel;
}

}  // namespace

std::optional<Graph> turn_integer_operands(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes(), needs_turning)) return std::nullopt;
  return rewrite(graph, reference::evaluate, [](Rewriter& rewriter, const Node& old) -> std::vector<Value> {
    if (!needs_turning(&old)) return {};
    Builder& b = rewriter.builder();
    std::vector<Value> operands = rewriter.operands(old);
    Value& right = operands[1];
    const Ints swap = swap_last_axes(right.rank());
    right = right.constant() ? b.fold(op::Transpose{swap}, {right})[0] : merged_transpose(b, right, swap);
    return {b.add(op::MatMul{true, *epilogue_of(old.op)}, operands)};
  });
}

}  // namespace kiln::cuda
