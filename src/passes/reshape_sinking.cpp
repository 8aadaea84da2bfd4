// Element-wise work moves ahead of a Reshape, next to the product or element-wise op that it can be fused with.
#include <algorithm>

#include "passes/axes.hpp"
#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// The shape in which `operand`, which broadcasts to `after`, broadcasts alike to `before`.
std::optional<Shape> shape_before_reshape(Value operand, const Shape& before, const Shape& after) {
  if (product(operand.shape()) == 1) return Shape{};
  const Shape own = padded_shape(operand.shape(), static_cast<int>(after.size()));
  if (own == after) return before;
  const auto groups = reshape_groups(before, after);
  if (!groups) return std::nullopt;
  Shape shape(before.size(), 1);
  for (const AxisGroup& group : *groups) {
    const Shape sizes = permute(own, group.to);
    if (product(sizes) == 1) continue;
    if (sizes != permute(after, group.to)) return std::nullopt;
    for (const std::int64_t axis : group.from) shape[axis] = before[axis];
  }
  if (product(shape) != product(own)) return std::nullopt;
  return shape;
}

Value ahead_of_reshape(Rewriter& rewriter, const Node& node, Value reshaped) {
  const Value result = node.output();
  if (!reshaped.as<op::Reshape>() || reshaped.shape() != result.shape()) return {};
  const Value source = reshaped.input(0);
  if (!is_product(source.node().op) && !is_elementwise(source.node().op)) return {};
  Builder& b = rewriter.builder();
  std::vector<Value> operands = rewriter.operands(node);
  for (Value& operand : operands) {
    const auto shape =
        operand == reshaped ? source.shape() : shape_before_reshape(operand, source.shape(), result.shape());
    // Reshaping a strided view would copy it.
    const bool strided = is_view(operand.node().op) && !operand.as<op::Reshape>() && !operand.input(0).constant();
    if (!shape || (strided && *shape != operand.shape())) return {};
    operand = merged_reshape(b, operand, *shape);
  }
  const Value moved = b.add(node.op, operands);
  name_rearranged(b, moved, result);
  return merged_reshape(b, moved, result.shape());
}

}  // namespace

Graph sink_reshapes(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (!is_elementwise(node.op)) return {};
    // The latest producer is the one that can take the work on.
    std::vector<Value> reshapes = rewriter.operands(node);
    std::erase_if(reshapes, [](Value v) { return !v.as<op::Reshape>(); });
    std::sort(reshapes.begin(), reshapes.end(), [](Value p, Value q) { return p.input(0).id() > q.input(0).id(); });
    for (const Value reshaped : reshapes) {
      const auto is_later = [&](Value old) {
        const Value v = rewriter[old];
        return v.id() > reshaped.input(0).id() && v.shape() == reshaped.shape() &&
               (is_product(v.node().op) || is_elementwise(v.node().op));
      };
      if (std::any_of(node.inputs.begin(), node.inputs.end(), is_later)) break;
      if (const Value moved = ahead_of_reshape(rewriter, node, reshaped)) return {moved};
    }
    return {};
  });
}

}  // namespace kiln
