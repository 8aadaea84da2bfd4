#include <algorithm>

#include "ir/packed_weights.hpp"
#include "ir/steps.hpp"
#include "passes/match.hpp"
#include "passes/rules.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// A result may have this many elements, or as many as its operands: folding must not blow an engine up.
constexpr std::int64_t kFoldedElements = 1 << 20;
/// Folding runs on plain loops, which take about a second for this many multiplications.
constexpr double kFoldedProducts = 1 << 28;

/// Decides what is worth computing now. What is not, is computed in each run instead.
class FoldingBudget {
 public:
  /// In all, one pass may write a few times what the model stores: enough to convert, scale and transpose each weight.
  explicit FoldingBudget(std::int64_t stored_elements) : elements_left_(16 * kFoldedElements + 32 * stored_elements) {}

  bool admit(const Node& node, const std::vector<Value>& operands) {
    const Op& op = node.op;
    if (is_leaf(op) || decides_sizes(op) || !is_static(dims_in(op))) return false;
    std::int64_t read = 0, written = 0;
    for (const Value operand : operands) {
      if (!operand.constant()) return false;
      read += operand.constant()->size();
    }
    if (const auto* unpack = op.as<op::Unpack>()) read *= 8 / unpack->bits;
    std::vector<TensorType> results;
    for (const Node::Result& result : node.results) {
      if (!is_static(results.emplace_back(result.type).shape)) return false;
      written += element_count(static_sizes(result.type.shape));
    }
    if (op.is<op::Reshape>()) return true;
    const double steps = steps_of(op, operands, results);
    if (written > std::max(read, kFoldedElements) || steps > std::max(kFoldedProducts, 2.0 * read)) return false;
    // A multiplication inside a sum costs far less than an element of its own.
    const std::int64_t cost = std::max(written, static_cast<std::int64_t>(steps / 32));
    if (cost > elements_left_) return ++declined_, false;
    elements_left_ -= cost;
    return true;
  }

  int declined() const { return declined_; }

 private:
  std::int64_t elements_left_;
  int declined_ = 0;
};

/// Whether a node dequantises what a product then takes as its weights, or a Gather as its table.
bool dequantizes_weights(const Graph& graph, const Node& node) {
  if (!node.op.is<op::Dequantize>() || !is_quantized_type(node.inputs[0].dtype())) return false;
  for (Value value = node.output(); !graph.users(value).empty();) {
    const Node& user = *graph.users(value).front();
    if (matrix_read_by_rows(user) == value) return true;
    if (!is_view(user.op)) return is_product(user.op) && user.inputs[1] == value;
    value = user.output();
  }
  return false;
}

bool stays_packed(const Graph& graph, const Node& node) {
  const auto decodes_it = [&](const Node* user) { return matrix_read_by_rows(*user) == node.output(); };
  return node.op.is<op::Unpack>() && std::ranges::any_of(graph.users(node.output()), decodes_it);
}

Graph fold_all(const Graph& graph, const PassContext& context, bool keep_quantized) {
  FoldingBudget budget(context.stored_elements.value_or(stored_elements(graph)));
  Graph folded = rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    const std::vector<Value> operands = rewriter.operands(node);
    if (stays_packed(graph, node)) return {};
    if ((keep_quantized && dequantizes_weights(graph, node)) || !budget.admit(node, operands)) return {};
    try {
      return rewriter.builder().fold(node.op, operands);
    } catch (const ValueError& error) {
      // It may lie in a branch that is never taken, so it is for a run to report.
      context.reporter.debug(format("{} is not folded: {}", node.describe(), error.what()));
      return {};
    }
  });
  // The last folding speaks for all.
  if (!keep_quantized && budget.declined() > 0) {
    context.reporter.warn(
        format("constant folding reached its limit; {} nodes on constants are left to each run", budget.declined()));
  }
  return folded;
}

}  // namespace

std::int64_t stored_elements(const Graph& graph) {
  std::int64_t count = 0;
  for (const Node* node : graph.nodes()) {
    for (const auto& subgraph : subgraphs_of(node->op)) count += stored_elements(*subgraph);
    if (const auto* constant = node->op.as<op::Constant>()) count += constant->data.size();
  }
  return count;
}

Graph fold_constants(const Graph& graph, const PassContext& context) { return fold_all(graph, context, false); }

Graph fold_constants_but_quantized(const Graph& graph, const PassContext& context) {
  return fold_all(graph, context, true);
}

}  // namespace kiln
