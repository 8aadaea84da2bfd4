#include "passes/axes.hpp"
#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

Value cancelled_reshape(Builder& b, Value x, const Shape& shape) {
  if (x.as<op::Reshape>()) x = x.input(0);
  if (x.shape() != shape && x.as<op::Transpose>()) {
    if (const Value moved = reshape_under_transpose(b, x, shape, false)) return moved;
  }
  return merged_reshape(b, x, shape);
}

Value cancelled_transpose(Builder& b, Value x, const Ints& perm) {
  const Value merged = merged_transpose(b, x, perm);
  const auto* transpose = merged.as<op::Transpose>();
  if (!transpose || moves_elements(merged.input(0).shape(), transpose->perm)) return merged;
  return cancelled_reshape(b, merged.input(0), merged.shape());
}

}  // namespace

Graph cancel_transposes(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    Builder& b = rewriter.builder();
    std::vector<Value> operands = rewriter.operands(node);
    if (node.op.is<op::Reshape>()) return {cancelled_reshape(b, operands[0], node.output().shape())};
    if (const auto* transpose = node.op.as<op::Transpose>()) {
      return {cancelled_transpose(b, operands[0], transpose->perm)};
    }
    if (const auto* matmul = node.op.as<op::MatMul>()) {
      const auto* transpose = operands[1].as<op::Transpose>();
      if (!transpose || transpose->perm != swap_last_axes(operands[1].rank())) return {};
      operands[1] = operands[1].input(0);
      return {b.add(op::MatMul{!matmul->transpose_b, matmul->epilogue}, operands)};
    }
    return {};
  });
}

}  // namespace kiln
