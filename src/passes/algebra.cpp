#include "passes/match.hpp"
#include "passes/rules.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

Value without_identity(Rewriter& rewriter, Value result) {
  const BinaryFn fn = result.as<op::Binary>()->fn;
  for (const auto& [x, other] : either_order(result, fn)) {
    Facts facts;
    if (x.type() != result.type() || other.is_weight()) continue;
    const auto number = facts.number(other);
    const bool second = other == result.input(1);
    Value simpler;
    if (number == 0.0 && (fn == BinaryFn::kAdd || (fn == BinaryFn::kSub && second))) simpler = rewriter[x];
    if (number == 1.0 && (fn == BinaryFn::kMul || (fn == BinaryFn::kDiv && second))) simpler = rewriter[x];
    if (number == 0.0 && fn == BinaryFn::kMax && is_float(x.dtype())) {
      simpler = unary(rewriter.builder(), UnaryFn::kRelu, rewriter[x]);
    }
    if (!simpler) continue;
    facts.pin(rewriter);
    return simpler;
  }
  return {};
}

Value power_as_product(Rewriter& rewriter, Value result) {
  Facts facts;
  const auto exponent = facts.number(result.input(1));
  if (result.input(0).type() != result.type() || (exponent != 1.0 && exponent != 2.0 && exponent != 3.0)) return {};
  facts.pin(rewriter);
  const Value x = rewriter[result.input(0)];
  Value power = x;
  for (int i = 1; i < *exponent; ++i) power = mul(rewriter.builder(), power, x);
  return power;
}

/// A Gather of one known index is a view.
Value gather_as_slice(Rewriter& rewriter, Value result) {
  const Value data = result.input(0);
  const Tensor* indices = result.input(1).constant();
  if (!indices || indices->size() != 1 || result.input(1).is_weight()) return {};
  const int axis = result.as<op::Gather>()->axis;
  const std::int64_t index = indices->to_ints()[0], size = data.dim(axis).min();
  if (index >= size || index < -size) return {};
  Builder& b = rewriter.builder();
  return reshape(b, narrow(b, rewriter[data], axis, index < 0 ? data.dim(axis) + index : index, 1), result.shape());
}

/// A Cast that undoes an exact widening.
Value without_round_trip(Rewriter& rewriter, Value result) {
  const Value wide = rewriter[result.input(0)];
  if (!wide.as<op::Cast>() || wide.input(0).dtype() != result.dtype()) return {};
  const DType from = result.dtype(), via = wide.dtype();
  const bool exact = from == DType::kBool || (is_half(from) && via == DType::kFloat32) ||
                     (from == DType::kFloat32 && via == DType::kFloat64) ||
                     (from == DType::kInt32 && via == DType::kInt64);
  return exact ? wide.input(0) : Value{};
}

}  // namespace

Graph simplify_algebra(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (node.op.is<op::Gather>()) return replace_with(gather_as_slice(rewriter, node.output()));
    if (node.op.is<op::Cast>()) return replace_with(without_round_trip(rewriter, node.output()));
    if (!node.op.is<op::Binary>()) return {};
    const Value result = node.output();
    return replace_with(is(result, BinaryFn::kPow) ? power_as_product(rewriter, result)
                                                   : without_identity(rewriter, result));
  });
}

}  // namespace kiln
