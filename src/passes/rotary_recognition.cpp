// x * cos + concat(-second half, first half) * sin becomes element-wise work on two views of x, with no copy between.
#include "passes/axes.hpp"
#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// Whether `part` is the first or the second half of the last axis of `x`.
bool is_half_of(Value part, Value x, int which) {
  const auto* slice = part.as<op::Slice>();
  if (!slice || part.input(0) != x || part.dim(-1) * 2 != x.dim(-1)) return false;
  op::Slice half{Shape(x.shape().size(), 0), x.shape(), Ints(x.shape().size(), 1)};
  half.starts.back() = part.dim(-1) * which;
  half.sizes.back() = part.dim(-1);
  return slice->starts == half.starts && slice->sizes == half.sizes && slice->steps == half.steps;
}

bool is_quarter_turn(Value turned, Value x) {
  const auto* concat = turned.as<op::Concat>();
  return concat && concat->axis == turned.rank() - 1 && turned.node().inputs.size() == 2 &&
         is(turned.input(0), UnaryFn::kNeg) && is_half_of(turned.input(0).input(0), x, 1) &&
         is_half_of(turned.input(1), x, 0);
}

Value as_rotation(Rewriter& rewriter, Value result, Value x, Value cos, Value sin) {
  const auto spans_features = [&](Value v) { return v.rank() > 0 && v.dim(-1) == x.dim(-1); };
  if (!is_float(x.dtype()) || x.shape() != result.shape() || !spans_features(cos) || !spans_features(sin)) return {};
  Builder& b = rewriter.builder();
  const auto in_halves = [&](Value old) {
    Shape shape = old.shape();
    shape.back() = 2;
    shape.push_back(floor_div(x.dim(-1), 2));
    return merged_reshape(b, rewriter[old], shape);
  };
  return merged_reshape(b, rotate_pairs(b, in_halves(x), in_halves(cos), in_halves(sin), -2), result.shape());
}

}  // namespace

Graph recognize_rotary_embeddings(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (!node.op.is<op::Binary>()) return {};
    for (const auto& [straight, crossed] : either_order(node.output(), BinaryFn::kAdd)) {
      for (const auto& [x, cos] : either_order(straight, BinaryFn::kMul)) {
        for (const auto& [turned, sin] : either_order(crossed, BinaryFn::kMul)) {
          if (!is_quarter_turn(turned, x)) continue;
          for (const Value part : {straight, crossed, turned, turned.input(0)}) rewriter.absorb(part.node());
          return replace_with(as_rotation(rewriter, node.output(), x, cos, sin));
        }
      }
    }
    return {};
  });
}

}  // namespace kiln
