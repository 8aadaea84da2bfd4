// A dense layer whose halves gate each other becomes two, so that the activation and the product become epilogues.
#include <algorithm>

#include "passes/match.hpp"
#include "passes/rules.hpp"

namespace kiln {
namespace {

/// With no more rows than this, a layer's time is that of starting it and of reading its weights.
constexpr std::int64_t kFewRows = 16;

bool is_gating_half(const Graph& graph, const Node& node) {
  const auto* slice = node.op.as<op::Slice>();
  if (!slice || graph.is_output(node.output())) return false;
  Shape half = node.inputs[0].shape();
  half.back() = floor_div(half.back(), 2);
  return slice->sizes == half && std::ranges::count(slice->steps, 1) == std::ssize(half) &&
         std::ranges::all_of(graph.users(node.output()), [](const Node* user) { return is_elementwise(user->op); });
}

struct DenseLayer {
  Value sums, bias;
};

std::optional<DenseLayer> dense_layer_of(const Graph& graph, Value result) {
  DenseLayer layer{result, {}};
  for (const auto& [sums, bias] : either_order(result, BinaryFn::kAdd)) {
    if (bias.constant() && bias.rank() > 0 && bias.dim(-1) == result.dim(-1) && is_per_channel(bias, sums) &&
        graph.only_user(sums)) {
      layer = {sums, bias};
    }
  }
  const Value sums = layer.sums;
  const bool is_dense = sums.as<op::MatMul>() && is_bare_product(sums.node().op) && is_float(sums.dtype()) &&
                        sums.input(1).constant() && sums.input(1).rank() == 2;
  return is_dense ? std::optional(layer) : std::nullopt;
}

Value fold_narrow(Builder& b, Value constant, int axis, const Dim& start, const Dim& size) {
  op::Slice slice{Shape(constant.shape().size()), constant.shape(), Ints(constant.shape().size(), 1)};
  slice.starts[axis] = start;
  slice.sizes[axis] = size;
  return b.fold(slice, {copy_constant(b, constant)})[0];
}

}  // namespace

Graph split_gates(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    if (!node.op.is<op::Slice>() || node.output().rank() < 2) return {};
    const Value both = node.inputs[0];
    const auto users = graph.users(both);
    const auto is_half = [&](const Node* user) { return is_gating_half(graph, *user); };
    const Dim rows = product(std::span(both.shape()).first(both.shape().size() - 1));
    if (graph.is_output(both) || users.size() != 2 || !std::ranges::all_of(users, is_half) || rows.min() <= kFewRows)
      return {};
    const std::optional<DenseLayer> layer = dense_layer_of(graph, both);
    const Dim &start = node.op.as<op::Slice>()->starts.back(), &size = node.output().dim(-1);
    if (!layer || !start.is_constant()) return {};

    Builder& b = rewriter.builder();
    const Node& matmul = layer->sums.node();
    b.set_sources({});
    rewriter.absorb(matmul);
    const Value weights = fold_narrow(b, matmul.inputs[1], output_axis(matmul), start, size);
    const Value sums = b.add(matmul.op, {rewriter[matmul.inputs[0]], weights});
    if (!layer->bias) return {sums};
    rewriter.absorb(both.node());
    return {add(b, sums, fold_narrow(b, layer->bias, layer->bias.rank() - 1, start, size))};
  });
}

}  // namespace kiln
