// Arithmetic, comparisons, casts and activations.
#include <array>
#include <cmath>

#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

using enum UnaryFn;
using enum BinaryFn;

template <UnaryFn fn>
Value unary_op(Builder& b, const Call& c) {
  return unary(b, fn, c[0]);
}

template <BinaryFn fn, bool swapped = false>
Value binary_op(Builder& b, const Call& c) {
  return binary(b, fn, c[swapped ? 1 : 0], c[swapped ? 0 : 1]);
}

template <BinaryFn fn>
Value variadic_op(Builder& b, const Call& c) {
  Value result;
  for (const Value x : c.tensors()) result = result ? binary(b, fn, result, x) : x;
  return result;
}

Value mean_op(Builder& b, const Call& c) {
  Value sum;
  for (const Value x : c.tensors()) sum = add_optional(b, widen(b, x), sum);
  return cast(b, divide(b, sum, static_cast<double>(c.items().size())), c[0].dtype());
}

Value pow_op(Builder& b, const Call& c) {
  const DType base = c[0].dtype(), exponent = c[1].dtype();
  if (base == exponent) return binary(b, kPow, c[0], c[1]);
  const DType common = is_float(base) ? compute_type(base) : is_float(exponent) ? DType::kFloat64 : DType::kInt64;
  const std::optional<double> literal = is_float(common) && c[1].rank() == 0 ? c[1].scalar() : std::nullopt;
  const Value power = literal ? scalar(b, common, *literal) : cast(b, c[1], common);
  return cast(b, binary(b, kPow, cast(b, c[0], common), power), base);
}

Value clip_op(Builder& b, const Call& c) {
  Value x = c[0];
  if (c.has("min")) x = maximum(b, x, c.real("min"));
  if (c.optional(1)) x = maximum(b, x, c.scalar(1));
  if (c.has("max")) x = minimum(b, x, c.real("max"));
  if (c.optional(2)) x = minimum(b, x, c.scalar(2));
  return x;
}

Value is_inf_op(Builder& b, const Call& c) {
  const Value x = widen(b, c[0]);
  Value found = unary(b, kIsInf, x);
  if (!c.flag("detect_negative", true)) found = binary(b, kAnd, found, less_than(b, 0.0, x));
  if (!c.flag("detect_positive", true)) found = binary(b, kAnd, found, less_than(b, x, 0.0));
  return found;
}

Value converted(Builder& b, const Call& c, DType to) {
  const bool is_float8 = is_float(to) && size_of(to) == 1 && to != DType::kFloat4E2M1FN;
  if (is_float8 && !c.flag("saturate", true)) refuse("saturate=0 is not supported for {}", to_string(to));
  if (to == DType::kInt4 && is_float(c[0].dtype())) {
    refuse("a cast from floats to int4 is not supported, as runtimes disagree on it; use QuantizeLinear");
  }
  return cast(b, c[0], to);
}

Value prelu_op(Builder& b, const Call& c) {
  const bool by_channel = c.opset() < 7 && c[1].rank() == 1 && c[0].rank() > 1;
  return leaky_relu(b, c[0], by_channel ? along_axis(b, c[1], 1, c[0].rank()) : c[1]);
}

Value exponential_unit(Builder& b, Value x, Value exponent, double alpha) {
  return where(b, less_than(b, x, 0.0), affine(b, sub(b, unary(b, kExp, exponent), 1.0), alpha), x);
}

Value swish(Builder& b, Value x, double alpha) { return mul(b, x, unary(b, kSigmoid, affine(b, x, alpha))); }

Value shrink(Builder& b, Value x, double bias, double threshold) {
  const Value above = keep_where(b, less_than(b, threshold, x), sub(b, x, bias), 0);
  return where(b, less_than(b, x, -threshold), add(b, x, bias), above);
}

/// A function of one tensor and up to two numbers. Recurrent and fused ops name these too.
struct Formula {
  const char* name;
  Value (*apply)(Builder& b, Value x, double first, double second);
  const char* attributes = "";
  std::array<double, 2> defaults = {};
};

template <UnaryFn fn>
Value plain_formula(Builder& b, Value x, double, double) {
  return unary(b, fn, x);
}

// clang-format off
constexpr Formula kFormulas[] = {
    {"Relu", plain_formula<kRelu>},
    {"Sigmoid", plain_formula<kSigmoid>},
    {"Softplus", plain_formula<kSoftplus>},
    {"Tanh", plain_formula<kTanh>},
    {"Expm1", [](Builder& b, Value x, double, double) { return exp_minus_one(b, x); }},
    {"Log1p", [](Builder& b, Value x, double, double) { return log_one_plus(b, x); }},
    {"HardSigmoid", hard_sigmoid, "alpha beta", {0.2, 0.5}},
    {"Shrink", shrink, "bias lambd", {0, 0.5}},
    {"Swish", [](Builder& b, Value x, double alpha, double) { return swish(b, x, alpha); }, "alpha", {1}},
    {"com.microsoft.QuickGelu", [](Builder& b, Value x, double alpha, double) { return swish(b, x, alpha); }, "alpha",
     {1.702}},
    {"Elu", [](Builder& b, Value x, double alpha, double) { return exponential_unit(b, x, x, alpha); }, "alpha", {1}},
    {"Celu", [](Builder& b, Value x, double alpha, double) {
       return exponential_unit(b, x, divide(b, x, alpha), alpha); }, "alpha", {1}},
    {"Selu", [](Builder& b, Value x, double alpha, double gamma) {
       return mul(b, exponential_unit(b, x, x, alpha), gamma); }, "alpha gamma", {1.6732632423543772, 1.05070098735548}},
    {"LeakyRelu", [](Builder& b, Value x, double alpha, double) {
       return leaky_relu(b, x, scalar(b, x.dtype(), alpha)); }, "alpha", {0.01}},
    {"ThresholdedRelu", [](Builder& b, Value x, double alpha, double) {
       return keep_where(b, less_than(b, alpha, x), x, 0); }, "alpha", {1}},
    {"HardSwish", [](Builder& b, Value x, double, double) { return mul(b, x, hard_sigmoid(b, x, 1.0 / 6, 0.5)); }},
    {"Mish", [](Builder& b, Value x, double, double) { return mul(b, x, unary(b, kTanh, unary(b, kSoftplus, x))); }},
    {"Softsign", [](Builder& b, Value x, double, double) { return divide(b, x, add(b, unary(b, kAbs, x), 1.0)); }},
    {"Affine", [](Builder& b, Value x, double alpha, double beta) {
       return add(b, mul(b, x, alpha), beta); }, "alpha beta", {1, 0}},
    {"ScaledTanh", [](Builder& b, Value x, double alpha, double beta) {
       return mul(b, unary(b, kTanh, mul(b, x, beta)), alpha); }, "alpha beta", {1, 1}},
};
// clang-format on

const Formula& formula_named(std::string_view name) {
  for (const Formula& formula : kFormulas) {
    if (lowercase(formula.name) == lowercase(name)) return formula;
  }
  refuse("the activation '{}' is not supported", printable(name));
}

Names parameter_names(const Formula& formula) {
  const std::string_view all = formula.attributes;
  const std::size_t space = all.find(' ');
  if (all.empty()) return {};
  return space == std::string_view::npos ? Names{all} : Names{all.substr(0, space), all.substr(space + 1)};
}

Value formula_op(Builder& b, const Call& c) {
  const Formula& formula = formula_named(c.node().op);
  std::vector<double> parameters;
  for (const std::string_view name : parameter_names(formula)) {
    parameters.push_back(c.real(name, formula.defaults[parameters.size()]));
  }
  return activation(b, formula.name, c[0], parameters);
}

UnaryFn gelu_kind(const Call& c) { return c.choice("approximate", {"none", "tanh"}) == 0 ? kGelu : kGeluTanh; }

Value gated(Builder& b, const Call& c, Value gate) { return cast(b, mul(b, gate, widen(b, c[1])), c[0].dtype()); }

}  // namespace

std::size_t activation_parameter_count(std::string_view name) { return parameter_names(formula_named(name)).size(); }

Value activation(Builder& b, std::string_view name, Value x, std::span<const double> parameters) {
  if (name == "Clip" && parameters.size() == 2) return clip(b, x, parameters[0], parameters[1]);
  const Formula& formula = formula_named(name);
  const auto parameter = [&](std::size_t i) { return i < parameters.size() ? parameters[i] : formula.defaults[i]; };
  const bool is_one_op = formula.apply == plain_formula<kRelu> || formula.apply == plain_formula<kSigmoid> ||
                         formula.apply == plain_formula<kSoftplus> || formula.apply == plain_formula<kTanh>;
  const Value operand = is_one_op ? x : is_float(x.dtype()) ? widen(b, x) : cast(b, x, DType::kFloat64);
  return cast(b, formula.apply(b, operand, parameter(0), parameter(1)), x.dtype());
}

Rules elementwise_rules() {
  // clang-format off
  Rules rules{
      {"Abs", unary_op<kAbs>}, {"Neg", unary_op<kNeg>}, {"Sign", unary_op<kSign>}, {"Floor", unary_op<kFloor>},
      {"Ceil", unary_op<kCeil>}, {"Round", unary_op<kRound>}, {"Sqrt", unary_op<kSqrt>}, {"Exp", unary_op<kExp>},
      {"Log", unary_op<kLog>}, {"Erf", unary_op<kErf>}, {"Reciprocal", unary_op<kReciprocal>},
      {"Sin", unary_op<kSin>}, {"Cos", unary_op<kCos>}, {"Tan", unary_op<kTan>}, {"Asin", unary_op<kAsin>},
      {"Acos", unary_op<kAcos>}, {"Atan", unary_op<kAtan>}, {"Sinh", unary_op<kSinh>}, {"Cosh", unary_op<kCosh>},
      {"Asinh", unary_op<kAsinh>}, {"Acosh", unary_op<kAcosh>}, {"Atanh", unary_op<kAtanh>},
      {"Not", unary_op<kNot>}, {"BitwiseNot", unary_op<kNot>}, {"IsNaN", unary_op<kIsNan>},
      {"Add", binary_op<kAdd>}, {"Sub", binary_op<kSub>}, {"Mul", binary_op<kMul>}, {"Div", binary_op<kDiv>},
      {"Equal", binary_op<kEqual>}, {"Less", binary_op<kLess>}, {"LessOrEqual", binary_op<kLessEqual>},
      {"Greater", binary_op<kLess, true>}, {"GreaterOrEqual", binary_op<kLessEqual, true>},
      {"And", binary_op<kAnd>}, {"Or", binary_op<kOr>}, {"Xor", binary_op<kXor>},
      {"BitwiseAnd", binary_op<kAnd>}, {"BitwiseOr", binary_op<kOr>}, {"BitwiseXor", binary_op<kXor>},
      {"Sum", variadic_op<kAdd>}, {"Min", variadic_op<kMin>}, {"Max", variadic_op<kMax>}, {"Mean", mean_op},
      {"Pow", pow_op},
      {"Clip", clip_op, "min max"},
      {"PRelu", prelu_op},
      {"IsInf", is_inf_op, "detect_negative detect_positive"},
      {"Where", [](Builder& b, const Call& c) { return where(b, c[0], c[1], c[2]); }},
      {"Mod", [](Builder& b, const Call& c) { return binary(b, c.flag("fmod") ? kRem : kMod, c[0], c[1]); }, "fmod"},
      {"BitShift", [](Builder& b, const Call& c) {
         return binary(b, c.choice("direction", {"LEFT", "RIGHT"}) == 0 ? kShiftLeft : kShiftRight, c[0], c[1]); },
       "direction"},
      {"Cast", [](Builder& b, const Call& c) { return converted(b, c, c.dtype("to")); }, "to saturate round_mode"},
      {"BitCast", [](Builder& b, const Call& c) { return b.add(op::BitCast{c.dtype("to")}, {c[0]}); }, "to"},
      {"CastLike", [](Builder& b, const Call& c) { return converted(b, c, c[1].dtype()); }, "saturate round_mode"},
      {"Gelu", [](Builder& b, const Call& c) { return unary(b, gelu_kind(c), c[0]); }, "approximate"},
      {"GeGLU", [](Builder& b, const Call& c) { return gated(b, c, unary(b, gelu_kind(c), widen(b, c[0]))); },
       "approximate"},
      {"SwiGLU", [](Builder& b, const Call& c) { return gated(b, c, swish(b, widen(b, c[0]), c.real("alpha", 1))); },
       "alpha"},
  };
  // clang-format on
  for (const Formula& formula : kFormulas) rules.emplace_back(formula.name, formula_op, formula.attributes);
  return rules;
}

}  // namespace kiln::onnx
