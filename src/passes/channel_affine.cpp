#include "passes/channel_affine.hpp"

namespace kiln {
namespace {

/// The constant of a node that scales or shifts `x` channel by channel; else none.
Value channel_constant(const Node& node, Value x) {
  if (!node.op.is<op::Binary>()) return {};
  const BinaryFn fn = node.op.as<op::Binary>()->fn;
  const bool commutes = fn == BinaryFn::kAdd || fn == BinaryFn::kMul;
  if (!commutes && ((fn != BinaryFn::kSub && fn != BinaryFn::kDiv) || node.inputs[0] != x)) return {};
  const Value other = node.inputs[node.inputs[0] == x ? 1 : 0];
  return other.constant() && is_per_channel(other, x) ? other : Value{};
}

}  // namespace

std::vector<const Node*> affine_steps(const Graph& graph, Value x) {
  std::vector<const Node*> steps;
  for (const Node* user; (user = graph.only_user(x)) && channel_constant(*user, x); x = user->output()) {
    steps.push_back(user);
  }
  return steps;
}

ChannelAffine fold_affine(Builder& b, Value x, const std::vector<const Node*>& steps) {
  const DType wide = compute_type(x.dtype());
  Value scale, shift;
  for (const Node* step : steps) {
    const Value old = channel_constant(*step, x);
    const Value c = fold_cast(b, fold_reshape(b, copy_constant(b, old), {product(old.shape())}), wide);
    const BinaryFn fn = step->op.as<op::Binary>()->fn;
    if (fn == BinaryFn::kMul || fn == BinaryFn::kDiv) {
      scale = fold_binary(b, fn, scale ? scale : scalar(b, wide, 1), c);
      if (shift) shift = fold_binary(b, fn, shift, c);
    } else {
      shift = fold_binary(b, fn, shift ? shift : scalar(b, wide, 0), c);
    }
    x = step->output();
  }
  return {scale, shift};
}

}  // namespace kiln
