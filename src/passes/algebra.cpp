#include "passes/match.hpp"
#include "passes/rules.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

Value behind_views(Value value) {
  while (is_view(value.node().op)) value = value.input(0);
  return value;
}

/// A weight that happens to be 0 or 1 is no identity.
std::optional<double> literal_number(Value value) {
  return behind_views(value).is_weight() ? std::nullopt : Facts().number(value);
}

/// 0 <= position, with which exporters give a mask its shape.
Value always_true(Rewriter& rewriter, Value result) {
  if (!behind_views(result.input(1)).as<op::Iota>() || literal_number(result.input(0)) != 0.0) return {};
  return full(rewriter.builder(), DType::kBool, result.shape(), 1);
}

/// Element-wise work is done before an Expand, on fewer elements, and Attention broadcasts its bias itself.
Value without_expanded_operands(Rewriter& rewriter, const Node& node) {
  const std::vector<Value> given = rewriter.operands(node);
  std::vector<Value> operands = given;
  for (std::size_t i = node.op.is<op::Attention>() ? 3 : 0; i < operands.size(); ++i) {
    while (operands[i].as<op::Expand>()) operands[i] = operands[i].input(0);
  }
  if (operands == given) return {};
  Builder& b = rewriter.builder();
  return b.add(op::Expand{node.output().shape()}, {b.add(node.op, operands)});
}

Value without_identity(Rewriter& rewriter, Value result) {
  const BinaryFn fn = result.as<op::Binary>()->fn;
  for (const auto& [x, other] : either_order(result, fn)) {
    if (x.dtype() != result.dtype()) continue;
    const double number = literal_number(rewriter[other]).value_or(-1);
    const bool second = other == result.input(1);
    Value simpler;
    if (number == 0.0 && (fn == BinaryFn::kAdd || (fn == BinaryFn::kSub && second))) simpler = rewriter[x];
    if (number == 1.0 && (fn == BinaryFn::kMul || (fn == BinaryFn::kDiv && second))) simpler = rewriter[x];
    if (number == 1.0 && fn == BinaryFn::kAnd && x.dtype() == DType::kBool) simpler = rewriter[x];
    if (number == 0.0 && fn == BinaryFn::kMax && is_float(x.dtype())) {
      simpler = unary(rewriter.builder(), UnaryFn::kRelu, rewriter[x]);
    }
    if (simpler) return rewriter.builder().add(op::Expand{result.shape()}, {simpler});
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

/// Neighbouring parts of a Concat that were cut from one tensor are taken in one piece.
Value with_rejoined_slices(Rewriter& rewriter, const Node& node) {
  Builder& b = rewriter.builder();
  const int axis = node.op.as<op::Concat>()->axis;
  std::vector<Value> parts;
  for (const Value part : rewriter.operands(node)) {
    const auto *first = parts.empty() ? nullptr : parts.back().as<op::Slice>(), *second = part.as<op::Slice>();
    if (first && second && parts.back().input(0) == part.input(0)) {
      op::Slice next = *first, both = *first;
      next.starts[axis] = first->starts[axis] + first->sizes[axis] * first->steps[axis];
      both.sizes[axis] = first->sizes[axis] + second->sizes[axis];
      if (next.starts == second->starts && next.steps == second->steps) {
        parts.back() = b.add(both, {part.input(0)});
        continue;
      }
    }
    parts.push_back(part);
  }
  return parts.size() < node.inputs.size() ? b.add(node.op, parts) : Value{};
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
    if (node.op.is<op::Concat>()) return replace_with(with_rejoined_slices(rewriter, node));
    if (!is_elementwise(node.op) && !node.op.is<op::Attention>()) return {};
    const Value result = node.output();
    const Value simpler = node.op.is<op::Cast>()             ? without_round_trip(rewriter, result)
                          : is(result, BinaryFn::kPow)       ? power_as_product(rewriter, result)
                          : is(result, BinaryFn::kLessEqual) ? always_true(rewriter, result)
                          : node.op.is<op::Binary>()         ? without_identity(rewriter, result)
                                                             : Value{};
    return replace_with(simpler ? simpler : without_expanded_operands(rewriter, node));
  });
}

}  // namespace kiln
