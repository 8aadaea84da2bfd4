#include "ir/size_arithmetic.hpp"

#include <algorithm>

#include "ir/limits.hpp"
#include "ir/steps.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

// Truth values are the Dims 0 and 1, so a comparison that cannot be decided still stays symbolic.
Dim is_positive(const Dim& a) { return max(min(a, 1), 0); }
Dim is_nonzero(const Dim& a) { return is_positive(a) + is_positive(-a); }

Dim is_less(const Dim& a, const Dim& b) {
  if (provably_less_equal(b, a)) return 0;
  return a.max() < b.min() ? 1 : is_positive(b - a);
}

std::optional<Dim> unary_on_size(UnaryFn fn, DType dtype, const Dim& a) {
  switch (fn) {
    case UnaryFn::kNeg:
      return -a;
    case UnaryFn::kAbs:
      return max(a, -a);
    case UnaryFn::kRelu:
      return max(a, 0);
    case UnaryFn::kNot:
      return dtype == DType::kBool ? 1 - a : -a - 1;
    default:
      return std::nullopt;
  }
}

std::optional<Dim> binary_on_sizes(BinaryFn fn, DType dtype, const Dim& a, const Dim& b) {
  const bool logical = dtype == DType::kBool;
  const auto truncated = [&] { return floor_div(max(a, 0), b) - floor_div(max(-a, 0), b); };
  switch (fn) {
    case BinaryFn::kAdd:
      return a + b;
    case BinaryFn::kSub:
      return a - b;
    case BinaryFn::kMul:
      return a * b;
    case BinaryFn::kDiv:
      if (auto quotient = exact_div(a, b)) return quotient;
      return provably_less_equal(0, b) ? std::optional(truncated()) : std::nullopt;
    case BinaryFn::kMod:
      return mod(a, b);
    case BinaryFn::kRem:
      return b.min() > 0 ? std::optional(a - truncated() * b) : std::nullopt;
    case BinaryFn::kPow:
      return b == 2 ? std::optional(a * a) : std::nullopt;
    case BinaryFn::kMin:
      return min(a, b);
    case BinaryFn::kMax:
      return max(a, b);
    case BinaryFn::kEqual:
      return a.max() < b.min() || b.max() < a.min() ? 0 : 1 - is_nonzero(a - b);
    case BinaryFn::kLess:
      return is_less(a, b);
    case BinaryFn::kLessEqual:
      return 1 - is_less(b, a);
    case BinaryFn::kAnd:
      return logical ? std::optional(min(a, b)) : std::nullopt;
    case BinaryFn::kOr:
      return logical ? std::optional(max(a, b)) : std::nullopt;
    case BinaryFn::kXor:
      return logical ? std::optional(is_nonzero(a - b)) : std::nullopt;
    default:
      return std::nullopt;
  }
}

std::optional<Dim> elementwise_on_sizes(const Op& op, DType dtype, const Shape& in) {
  if (const auto* unary = op.as<op::Unary>()) return unary_on_size(unary->fn, dtype, in[0]);
  if (const auto* binary = op.as<op::Binary>()) return binary_on_sizes(binary->fn, dtype, in[0], in[1]);
  if (op.is<op::Where>()) return in[0] == 1 ? in[1] : in[0] == 0 ? in[2] : in[2] + in[0] * (in[1] - in[2]);
  if (const auto* cast = op.as<op::Cast>()) return cast->to == DType::kBool ? is_nonzero(in[0]) : in[0];
  return std::nullopt;
}

/// Runs a movement op on the positions of the elements, rather than on the elements. Operand 1 of a Gather is kept.
std::optional<Shape> move_sizes(const Op& op, const std::vector<Value>& operands, const Shape& result,
                                Evaluator evaluator) {
  const bool indexed = op.kind() >= OpKind::kGather;
  Shape table;
  std::vector<Tensor> tensors;
  for (const Value operand : operands) {
    if (indexed && tensors.size() == 1) {
      if (!operand.constant()) return std::nullopt;
      tensors.push_back(*operand.constant());
      continue;
    }
    Ints positions;
    const Shape elements = *tracked_elements(operand);
    for (const Dim& element : elements) positions.push_back(std::ssize(table)), table.push_back(element);
    tensors.push_back(Tensor::from_ints(DType::kInt64, static_sizes(operand.shape()), positions));
  }
  const TensorType type{DType::kInt64, result};
  Shape moved;
  for (const std::int64_t position : evaluator(op, tensors, {&type, 1})[0].to_ints()) moved.push_back(table[position]);
  return moved;
}

std::optional<Shape> reduce_sizes(ReduceFn fn, const Shape& elements) {
  if (elements.empty() || fn == ReduceFn::kMean) return std::nullopt;
  Dim total = elements[0];
  for (const Dim& next : std::span(elements).subspan(1)) {
    total = fn == ReduceFn::kSum    ? total + next
            : fn == ReduceFn::kProd ? total * next
            : fn == ReduceFn::kMin  ? min(total, next)
                                    : max(total, next);
  }
  return Shape{total};
}

bool is_trackable(const TensorType& type) {
  const bool exact = type.dtype == DType::kInt64 || type.dtype == DType::kInt32 || type.dtype == DType::kBool;
  return exact && is_static(type.shape) && product(type.shape).value() <= kMostTrackedElements;
}

bool moves_elements(const Op& op) {
  if (const auto* scatter = op.as<op::ScatterElements>()) return scatter->fn == ScatterFn::kReplace;
  if (const auto* scatter = op.as<op::ScatterND>()) return scatter->fn == ScatterFn::kReplace;
  return op.kind() >= OpKind::kReshape && op.kind() <= OpKind::kGatherND;
}

}  // namespace

std::optional<Shape> tracked_elements(Value value) {
  if (const auto* dims = value.as<op::Dims>()) return dims->values;
  if (!value.constant() || value.is_weight() || !is_trackable(value.type())) return std::nullopt;
  return to_shape(value.constant()->to_ints());
}

std::optional<Shape> compute_on_sizes(const Op& op, const std::vector<Value>& operands, const TensorType& result,
                                      Evaluator evaluator) {
  if (operands.empty() || decides_sizes(op) || !is_trackable(result)) return std::nullopt;
  if (op.is<op::Cast>() && is_float(operands[0].dtype()) && is_integer(result.dtype)) {
    return truncated_float_sizes(operands[0]);
  }
  std::vector<Tensor> literals;
  for (const Value operand : operands) {
    if (!tracked_elements(operand)) return std::nullopt;
    if (operand.constant()) literals.push_back(*operand.constant());
  }
  if (!is_static(dims_in(op)) || steps_of(op, operands, {&result, 1}) > kMaxResults) return std::nullopt;
  if (literals.size() == operands.size()) return to_shape(evaluator(op, literals, {&result, 1})[0].to_ints());
  if (moves_elements(op)) return move_sizes(op, operands, result.shape, evaluator);
  if (const auto* reduce = op.as<op::Reduce>(); reduce && product(result.shape) == 1) {
    return reduce_sizes(reduce->fn, *tracked_elements(operands[0]));
  }
  if (!is_elementwise(op)) return std::nullopt;

  std::vector<Shape> expanded;
  for (const Value operand : operands)
    expanded.push_back(*move_sizes(op::Expand{result.shape}, {operand}, result.shape, evaluator));
  Shape elements;
  for (std::size_t i = 0; i < expanded[0].size(); ++i) {
    Shape in;
    for (const Shape& operand : expanded) in.push_back(operand[i]);
    const auto element = elementwise_on_sizes(op, operands[0].dtype(), in);
    if (!element) return std::nullopt;
    elements.push_back(*element);
  }
  return elements;
}

}  // namespace kiln
