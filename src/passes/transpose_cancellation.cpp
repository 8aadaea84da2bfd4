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

/// A dense layer between two Reshapes that only flatten transposed rows, run on the rows as they are.
Value unflattened_dense(Rewriter& rewriter, Value result) {
  const Graph& graph = rewriter.graph();
  const Value last = result.input(0);
  const Value sums = is(last, BinaryFn::kAdd) ? last.input(0) : last;
  if (!sums.as<op::MatMul>() || !is_bare_product(sums.node().op) || sums.input(1).rank() != 2) return {};
  if (!graph.only_user(last) || !graph.only_user(sums) || result.rank() < 2 || result.dim(-1) != sums.dim(-1))
    return {};
  const Value flat = rewriter[sums.input(0)];
  if (!flat.as<op::Reshape>() || !flat.input(0).as<op::Transpose>() || sums.dim(-1).min() < 1) return {};
  if (last != sums && (last.input(1).rank() > 1 || !is_per_channel(last.input(1), sums))) return {};
  Builder& b = rewriter.builder();
  Shape rows = result.shape();
  rows.back() = flat.dim(-1);
  b.set_sources(sums.node().sources);
  const Value dense = b.add(sums.node().op, {cancelled_reshape(b, flat, rows), rewriter[sums.input(1)]});
  name_rearranged(b, dense.input(0), sums.input(0));
  return last == sums ? dense : add(b, dense, rewriter[last.input(1)]);
}

}  // namespace

Graph cancel_transposes(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    Builder& b = rewriter.builder();
    std::vector<Value> operands = rewriter.operands(node);
    if (node.op.is<op::Reshape>()) {
      const Value dense = unflattened_dense(rewriter, node.output());
      return {dense ? dense : cancelled_reshape(b, operands[0], node.output().shape())};
    }
    if (const auto* transpose = node.op.as<op::Transpose>()) {
      name_rearranged(b, operands[0], node.output());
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
