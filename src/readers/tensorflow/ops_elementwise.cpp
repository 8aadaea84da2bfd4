#include <numbers>

#include "readers/formulas.hpp"
#include "readers/tensorflow/call.hpp"
#include "support/numeric.hpp"

namespace kiln::tensorflow {
namespace {

using U = UnaryFn;
using B = BinaryFn;

constexpr OpRule unary_rule(std::string_view op, UnaryFn fn) {
  return {op, [](Call& c) { return unary(c.b, static_cast<U>(c.variant), c.in(0)); }, static_cast<int>(fn)};
}

constexpr OpRule binary_rule(std::string_view op, BinaryFn fn) {
  return {op, [](Call& c) { return binary(c.b, static_cast<B>(c.variant), c.in(0), c.in(1)); }, static_cast<int>(fn)};
}

Value convert_round(Call& c) { return is_float(c.in(0).dtype()) ? unary(c.b, U::kRound, c.in(0)) : c.in(0); }
Value convert_reciprocal(Call& c) {
  return is_float(c.in(0).dtype()) ? unary(c.b, U::kReciprocal, c.in(0)) : divide(c.b, 1.0, c.in(0));
}

Value convert_floor_div(Call& c) {
  const Value x = c.in(0), y = c.in(1);
  if (is_float(x.dtype())) return unary(c.b, U::kFloor, divide(c.b, x, y));
  // Sizes stay symbolic, in their simplest form.
  const auto sizes = c.b.known_dims(x), divisors = c.b.known_dims(y);
  if (sizes && divisors && x.rank() <= 1 && y.rank() <= x.rank() &&
      (divisors->size() == 1 || divisors->size() == sizes->size())) {
    Shape quotients;
    for (std::size_t i = 0; i < sizes->size(); ++i) {
      quotients.push_back(floor_div((*sizes)[i], (*divisors)[i % divisors->size()]));
    }
    return reshape(c.b, dims_tensor(c.b, quotients, x.dtype()), x.shape());
  }
  return floor_quotient(c.b, x, y);
}

Value convert_truncate_div(Call& c) { return round_towards_zero(c.b, divide(c.b, c.in(0), c.in(1))); }

Value zero_where_zero(Call& c, Value test, Value otherwise) {
  return where(c.b, equal_to(c.b, test, 0.0), scalar(c.b, otherwise.dtype(), 0), otherwise);
}

Value convert_atan2(Call& c) {
  const Value y = c.in(0), x = c.in(1);
  const Value are_infinite = binary(c.b, B::kAnd, unary(c.b, U::kIsInf, x), unary(c.b, U::kIsInf, y));
  const Value diagonal = mul(c.b, unary(c.b, U::kSign, y), unary(c.b, U::kSign, x));
  const Value slope = zero_where_zero(c, y, where(c.b, are_infinite, diagonal, divide(c.b, y, x)));
  const Value angle = where(c.b, unary(c.b, U::kIsNan, x), x, unary(c.b, U::kAtan, slope));
  // A reciprocal shows the sign of a zero too.
  const auto negative = [&](Value v) { return less_than(c.b, add(c.b, v, unary(c.b, U::kReciprocal, v)), 0.0); };
  const Value turn = where(c.b, negative(y), sub(c.b, angle, std::numbers::pi), add(c.b, angle, std::numbers::pi));
  return where(c.b, negative(x), turn, angle);
}

Value convert_broadcast_select(Call& c) {
  // A condition that is one value throughout, as a dropout mask that keeps everything is, decides now.
  const auto uniform = c.in(0).as<op::Expand>() ? c.in(0).input(0).scalar() : std::nullopt;
  if (!uniform) return where(c.b, c.in(0), c.in(1), c.in(2));
  const Shape shapes[] = {c.in(0).shape(), c.in(1).shape(), c.in(2).shape()};
  return expand(c.b, c.in(*uniform != 0 ? 1 : 2), c.b.broadcast_shapes(shapes));
}

Value convert_select(Call& c) {
  Value condition = c.in(0);
  // Select's vector picks whole rows.
  if (condition.rank() == 1 && c.in(1).rank() > 1) condition = along_axis(c.b, condition, 0, c.in(1).rank());
  return where(c.b, condition, c.in(1), c.in(2));
}

Value convert_bias_add(Call& c) {
  const Value x = c.in(0), bias = c.in(1);
  return add(c.b, x, c.channels_first() ? along_axis(c.b, bias, 1, x.rank()) : bias);
}

Value convert_cast(Call& c) {
  const DType to = c.def.dtype("DstT");
  if (c.def.flag("Truncate") && is_float(to) && size_of(to) < size_of(c.in(0).dtype())) {
    refuse("a cast that truncates, rather than rounds, is not supported");
  }
  return cast(c.b, c.in(0), to);
}

constexpr OpRule kElementwiseRules[] = {
    unary_rule("Abs", U::kAbs),
    unary_rule("Acos", U::kAcos),
    unary_rule("Acosh", U::kAcosh),
    unary_rule("Asin", U::kAsin),
    unary_rule("Asinh", U::kAsinh),
    unary_rule("Atan", U::kAtan),
    unary_rule("Atanh", U::kAtanh),
    unary_rule("Ceil", U::kCeil),
    unary_rule("Cos", U::kCos),
    unary_rule("Cosh", U::kCosh),
    unary_rule("Erf", U::kErf),
    unary_rule("Exp", U::kExp),
    unary_rule("Floor", U::kFloor),
    unary_rule("Invert", U::kNot),
    unary_rule("IsInf", U::kIsInf),
    unary_rule("IsNan", U::kIsNan),
    unary_rule("Log", U::kLog),
    unary_rule("LogicalNot", U::kNot),
    unary_rule("Neg", U::kNeg),
    unary_rule("Relu", U::kRelu),
    unary_rule("Sigmoid", U::kSigmoid),
    unary_rule("Sign", U::kSign),
    unary_rule("Sin", U::kSin),
    unary_rule("Sinh", U::kSinh),
    unary_rule("Softplus", U::kSoftplus),
    unary_rule("Sqrt", U::kSqrt),
    unary_rule("Tan", U::kTan),
    unary_rule("Tanh", U::kTanh),
    binary_rule("Add", B::kAdd),
    binary_rule("AddV2", B::kAdd),
    binary_rule("BitwiseAnd", B::kAnd),
    binary_rule("BitwiseOr", B::kOr),
    binary_rule("BitwiseXor", B::kXor),
    binary_rule("Div", B::kDiv),
    binary_rule("Equal", B::kEqual),
    binary_rule("FloorMod", B::kMod),
    binary_rule("LeftShift", B::kShiftLeft),
    binary_rule("Less", B::kLess),
    binary_rule("LessEqual", B::kLessEqual),
    binary_rule("LogicalAnd", B::kAnd),
    binary_rule("LogicalOr", B::kOr),
    binary_rule("Maximum", B::kMax),
    binary_rule("Minimum", B::kMin),
    binary_rule("Mod", B::kRem),
    binary_rule("Mul", B::kMul),
    binary_rule("Pow", B::kPow),
    binary_rule("RealDiv", B::kDiv),
    binary_rule("RightShift", B::kShiftRight),
    binary_rule("Sub", B::kSub),
    binary_rule("TruncateMod", B::kRem),
    {"AddN", [](Call& c) { return sum_of(c.b, c.inputs); }},
    {"Atan2", convert_atan2},
    {"BiasAdd", convert_bias_add},
    {"BiasAddV1", convert_bias_add},
    {"Cast", convert_cast},
    {"ClipByValue", [](Call& c) { return maximum(c.b, minimum(c.b, c.in(0), c.in(2)), c.in(1)); }},
    {"DivNoNan", [](Call& c) { return zero_where_zero(c, c.in(1), divide(c.b, c.in(0), c.in(1))); }},
    {"Elu", [](Call& c) { return elu(c.b, c.in(0), 1); }},
    {"Erfc", [](Call& c) { return sub(c.b, 1.0, unary(c.b, U::kErf, c.in(0))); }},
    {"Expm1", [](Call& c) { return exp_minus_one(c.b, c.in(0)); }},
    {"FloorDiv", convert_floor_div},
    {"Greater", [](Call& c) { return less_than(c.b, c.in(1), c.in(0)); }},
    {"GreaterEqual", [](Call& c) { return binary(c.b, B::kLessEqual, c.in(1), c.in(0)); }},
    {"Inv", convert_reciprocal},
    {"IsFinite", [](Call& c) { return is_finite(c.b, c.in(0)); }},
    {"LeakyRelu",
     [](Call& c) { return leaky_relu(c.b, c.in(0), scalar(c.b, c.in(0).dtype(), c.def.real("alpha", 0.2F))); }},
    {"Log1p", [](Call& c) { return log_one_plus(c.b, c.in(0)); }},
    {"MulNoNan", [](Call& c) { return zero_where_zero(c, c.in(1), mul(c.b, c.in(0), c.in(1))); }},
    {"NotEqual", [](Call& c) { return unary(c.b, U::kNot, equal_to(c.b, c.in(0), c.in(1))); }},
    {"Reciprocal", convert_reciprocal},
    {"Relu6", [](Call& c) { return clip(c.b, c.in(0), 0, 6); }},
    {"Rint", convert_round},
    {"Round", convert_round},
    {"Rsqrt", [](Call& c) { return unary(c.b, U::kReciprocal, unary(c.b, U::kSqrt, c.in(0))); }},
    {"Select", convert_select},
    {"SelectV2", convert_broadcast_select},
    {"Selu", [](Call& c) { return selu(c.b, c.in(0)); }},
    {"Softsign", [](Call& c) { return divide(c.b, c.in(0), add(c.b, unary(c.b, U::kAbs, c.in(0)), 1.0)); }},
    {"Square", [](Call& c) { return mul(c.b, c.in(0), c.in(0)); }},
    {"SquaredDifference",
     [](Call& c) {
       const Value difference = sub(c.b, c.in(0), c.in(1));
       return mul(c.b, difference, difference);
     }},
    {"TruncateDiv", convert_truncate_div},
    {"Xdivy", [](Call& c) { return zero_where_zero(c, c.in(0), divide(c.b, c.in(0), c.in(1))); }},
    {"Xlog1py", [](Call& c) { return zero_where_zero(c, c.in(0), mul(c.b, c.in(0), log_one_plus(c.b, c.in(1)))); }},
    {"Xlogy", [](Call& c) { return zero_where_zero(c, c.in(0), mul(c.b, c.in(0), unary(c.b, U::kLog, c.in(1)))); }},
};

}  // namespace

std::span<const OpRule> elementwise_rules() { return kElementwiseRules; }

}  // namespace kiln::tensorflow
