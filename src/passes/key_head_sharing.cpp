// Exporters copy each key and value head for the query heads that share it. Attention shares them by itself.
#include "passes/axes.hpp"
#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// `x` with one of each run of equal neighbours on `axis`, if an Expand made those runs; else none.
Value without_repeats(Builder& b, Value x, int axis) {
  if (x.as<op::Transpose>() || x.as<op::Cast>()) {
    const auto* transpose = x.as<op::Transpose>();
    const Value inner = without_repeats(b, x.input(0), transpose ? static_cast<int>(transpose->perm[axis]) : axis);
    return inner ? b.add(x.node().op, {inner}) : inner;
  }
  const Value expanded = x.as<op::Reshape>() ? x.input(0) : x;
  if (!expanded.as<op::Expand>()) return {};
  const Shape& after = expanded.shape();
  const Shape before = padded_shape(expanded.input(0).shape(), expanded.rank());
  for (int repeated = 0; repeated < expanded.rank(); ++repeated) {
    Shape once = after;
    once[repeated] = 1;
    const std::optional<Dim> distinct = exact_div(x.dim(axis), after[repeated]);
    const Dim run = product(std::span(after).subspan(repeated + 1));
    if (once != before || !distinct || run != product(std::span(x.shape()).subspan(axis + 1))) continue;
    Shape shape = x.shape();
    shape[axis] = *distinct;
    return merged_reshape(b, expanded.input(0), shape);
  }
  return {};
}

}  // namespace

Graph share_key_heads(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (!node.op.is<op::Attention>()) return {};
    Builder& b = rewriter.builder();
    std::vector<Value> operands = rewriter.operands(node);
    for (const int i : {1, 2}) operands[i] = without_repeats(b, operands[i], 2);
    if (!operands[1] || !operands[2] || operands[1].dim(2) != operands[2].dim(2)) return {};
    return {b.add(node.op, operands)};
  });
}

}  // namespace kiln
