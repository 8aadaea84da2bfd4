#include <algorithm>

#include "passes/match.hpp"
#include "passes/rules.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// A result may have this many elements, or as many as its operands: folding must not blow an engine up.
constexpr std::int64_t kFoldedElements = 1 << 20;
/// Folding runs on plain loops, which take about a second for this many multiplications.
constexpr double kFoldedProducts = 1 << 28;

bool is_foldable(const Node& node, const std::vector<Value>& operands) {
  const Op& op = node.op;
  if (op.is<op::Input>() || op.is<op::Constant>() || op.is<op::Opaque>() || decides_sizes(op)) return false;
  if (!subgraphs_of(op).empty() || !is_static(dims_in(op))) return false;
  std::int64_t read = 0, written = 0;
  for (const Value operand : operands) {
    if (!operand.constant()) return false;
    read += operand.constant()->size();
  }
  for (const Node::Result& result : node.results) {
    if (!is_static(result.type.shape)) return false;
    written += element_count(static_sizes(result.type.shape));
  }
  if (is_product(op) && written > 0) {
    const Dim depth =
        op.is<op::MatMul>() ? operands[0].dim(-1) : floor_div(product(operands[1].shape()), operands[1].dim(0));
    if (static_cast<double>(written) * static_cast<double>(depth.value()) > kFoldedProducts) return false;
  }
  return written <= std::max(read, kFoldedElements);
}

/// Whether a node dequantises what a product then takes as its weights.
bool dequantizes_weights(const Graph& graph, const Node& node) {
  if (!node.op.is<op::Dequantize>() || !is_8bit(node.inputs[0].dtype())) return false;
  for (Value value = node.output(); !graph.users(value).empty();) {
    const Node& user = *graph.users(value).front();
    if (!is_view(user.op)) return is_product(user.op) && user.inputs[1] == value;
    value = user.output();
  }
  return false;
}

Graph fold_all(const Graph& graph, const PassContext& context, bool keep_quantized) {
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    const std::vector<Value> operands = rewriter.operands(node);
    if (!is_foldable(node, operands) || (keep_quantized && dequantizes_weights(graph, node))) return {};
    try {
      return rewriter.builder().fold(node.op, operands);
    } catch (const ValueError& error) {
      // It may lie in a branch that is never taken, so it is for a run to report.
      context.reporter.debug(format("{} is not folded: {}", node.describe(), error.what()));
      return {};
    }
  });
}

}  // namespace

Graph fold_constants(const Graph& graph, const PassContext& context) { return fold_all(graph, context, false); }

Graph fold_constants_but_quantized(const Graph& graph, const PassContext& context) {
  return fold_all(graph, context, true);
}

}  // namespace kiln
