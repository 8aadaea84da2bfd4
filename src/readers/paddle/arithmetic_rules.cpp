// Element-wise ops.
#include <numbers>
#include <tuple>

#include "ir/size_arithmetic.hpp"
#include "readers/paddle/formats.hpp"
#include "readers/paddle/rules.hpp"

namespace kiln::paddle {
namespace {

/// The two operands in one type. A legacy `axis` says where the axes of the one of lower rank start.
std::pair<Value, Value> aligned_operands(Builder& b, const Call& c) {
  Value x = c[0], y = c[1];
  const std::int64_t axis = c.integer("axis", -1), rank = std::max(x.rank(), y.rank());
  Value& lower = x.rank() < y.rank() ? x : y;
  if (axis >= 0 && axis < rank - lower.rank()) lower = unsqueeze(b, lower, axis_range(lower.rank(), rank - axis));
  const auto priority = [](Value v) { return std::tuple(is_float(v.dtype()), v.rank() > 0, size_of(v.dtype())); };
  const DType dtype = priority(x) < priority(y) ? y.dtype() : x.dtype();
  return {cast(b, x, dtype), cast(b, y, dtype)};
}

template <BinaryFn kFn, bool kSwapped = false>
Value binary_rule(Builder& b, const Call& c) {
  const auto [x, y] = aligned_operands(b, c);
  return kSwapped ? binary(b, kFn, y, x) : binary(b, kFn, x, y);
}

template <BinaryFn kFn>
Value logical_rule(Builder& b, const Call& c) {
  const Value x = cast(b, c[0], DType::kBool);
  return binary(b, kFn, x, cast(b, c[1], DType::kBool));
}

Value floor_divide_rule(Builder& b, const Call& c) {
  const auto [x, y] = aligned_operands(b, c);
  if (is_float(x.dtype())) {
    const Value plain = unary(b, UnaryFn::kFloor, divide(b, x, y));
    if (truncated_float_sizes(plain)) return plain;
    // As in Python, 1 // 0.1 is 9, though the quotient rounds to 10.
    const Value exact = unary(b, UnaryFn::kRound, divide(b, sub(b, x, binary(b, BinaryFn::kMod, x, y)), y));
    return where(b, unary(b, UnaryFn::kIsNan, exact), plain, exact);
  }
  const std::optional<Shape> size = product(x.shape()) == 1 && y.scalar() ? b.known_dims(x) : std::nullopt;
  if (size)
    return expand(b, reshape(b, dim_scalar(b, floor_div((*size)[0], truncated(*y.scalar())), x.dtype()), x.shape()),
                  y.shape());
  return floor_quotient(b, x, y);
}

Value scale_rule(Builder& b, const Call& c) {
  const bool after = c.flag("bias_after_scale", true);
  const Value factor = c.scalar(1, "scale", c[0].dtype(), 1), x = affine(b, c[0], 1, after ? 0 : c.real("bias", 0));
  return affine(b, factor.scalar() == 1 ? x : mul(b, x, factor), 1, after ? c.real("bias", 0) : 0);
}

Value clip_rule(Builder& b, const Call& c) {
  const Value above = maximum(b, c[0], c.scalar(1, "min", c[0].dtype(), 0));
  return minimum(b, above, c.scalar(2, "max", c[0].dtype(), 0));
}

Value round_rule(Builder& b, const Call& c) {
  if (c.integer("decimals", 0) != 0) unsupported("rounding to decimals");
  // The attribute came with Paddle 3, which takes ties to even.
  return c.has("decimals") ? unary(b, UnaryFn::kRound, c[0]) : round_half_away(b, c[0]);
}

Value prelu_rule(Builder& b, const Call& c) {
  const std::string mode = c.text("mode", "all");
  if (mode == "element") return leaky_relu(b, c[0], c[1]);
  return leaky_relu(
      b, c[0], mode == "all" ? reshape(b, c[1], {}) : along_axis(b, c[1], is_channels_last(c) ? -1 : 1, c[0].rank()));
}

Value softplus_rule(Builder& b, const Call& c) {
  const double beta = c.real("beta", 1), threshold = c.real("threshold", 20);
  const Value scaled = affine(b, c[0], beta), smooth = affine(b, unary(b, UnaryFn::kSoftplus, scaled), 1 / beta);
  // From 17 on, float32 cannot tell the two apart.
  return threshold >= 17 ? smooth : where(b, less_than(b, threshold, scaled), c[0], smooth);
}

Value hard_swish_rule(Builder& b, const Call& c) {
  const double scale = c.real("scale", 6);
  return mul(b, c[0],
             clip(b, affine(b, c[0], 1 / scale, c.real("offset", 3) / scale), 0, c.real("threshold", 6) / scale));
}

Value celu_rule(Builder& b, const Call& c) {
  const double alpha = c.real("alpha", 1);
  return where(b, less_than(b, c[0], 0.0), mul(b, exp_minus_one(b, divide(b, c[0], alpha)), alpha), c[0]);
}

Value soft_shrink_rule(Builder& b, const Call& c) {
  const double threshold = c.real("threshold|lambda", 0.5);
  return sub(b, c[0], clip(b, c[0], -threshold, threshold));
}

/// Before Paddle 3, floats are equal if they differ by less than 1e-8.
Value equal_rule(Builder& b, const Call& c) {
  const Value same = binary_rule<BinaryFn::kEqual>(b, c);
  if (!c.flag("is_legacy") || !is_float(c[0].dtype())) return same;
  const Value distance = unary(b, UnaryFn::kAbs, binary_rule<BinaryFn::kSub>(b, c));
  return binary(b, BinaryFn::kOr, same, less_than(b, distance, 1e-8));
}

/// Paddle 3, whose op is `hardshrink`, keeps a value that is exactly the threshold.
Value hard_shrink_rule(Builder& b, const Call& c) {
  const BinaryFn below = c.type() == "hardshrink" ? BinaryFn::kLessEqual : BinaryFn::kLess;
  return keep_where(b, binary(b, below, c.real("threshold", 0.5), unary(b, UnaryFn::kAbs, c[0])), c[0], 0);
}

}  // namespace

DType dtype_attribute(const Call& c, DType fallback, std::string_view names) {
  const std::string name = lowercase(c.text(names));
  if (!c.has(names) || name.starts_with("undefined") || (name.empty() && c.integer(names) < 0)) return fallback;
  const std::optional<DType> dtype = name.empty() ? dtype_of_code(c.integer(names)) : parse_dtype(name);
  if (!dtype) unsupported(format("the type {}", name.empty() ? format("{}", c.integer(names)) : name));
  return *dtype;
}

std::vector<Rule> arithmetic_rules() {
  using enum UnaryFn;
  using enum BinaryFn;
  using B = Builder&;
  using C = const Call&;
  return {
      {"add|elementwise_add", binary_rule<kAdd>, "X Y"},
      {"subtract|elementwise_sub", binary_rule<kSub>, "X Y"},
      {"multiply|elementwise_mul", binary_rule<kMul>, "X Y"},
      {"divide|elementwise_div", binary_rule<kDiv>, "X Y"},
      {"elementwise_pow", binary_rule<kPow>, "X Y"},
      {"maximum|elementwise_max", binary_rule<kMax>, "X Y"},
      {"minimum|elementwise_min", binary_rule<kMin>, "X Y"},
      {"remainder|elementwise_mod", binary_rule<kMod>, "X Y"},
      {"floor_divide|elementwise_floordiv", floor_divide_rule, "X Y"},
      {"equal", equal_rule, "X Y"},
      {"not_equal", [](B b, C c) { return logical_not(b, equal_rule(b, c)); }, "X Y"},
      {"less_than", binary_rule<kLess>, "X Y"},
      {"less_equal", binary_rule<kLessEqual>, "X Y"},
      {"greater_than", binary_rule<kLess, true>, "X Y"},
      {"greater_equal", binary_rule<kLessEqual, true>, "X Y"},
      {"bitwise_and", binary_rule<kAnd>, "X Y"},
      {"bitwise_or", binary_rule<kOr>, "X Y"},
      {"bitwise_xor", binary_rule<kXor>, "X Y"},
      {"logical_and", logical_rule<kAnd>, "X Y"},
      {"logical_or", logical_rule<kOr>, "X Y"},
      {"logical_xor", logical_rule<kXor>, "X Y"},
      {"logical_not", [](B b, C c) { return logical_not(b, c[0]); }},
      {"add_n", [](B b, C c) { return sum_of(b, c.all()); }},
      {"where", [](B b, C c) { return where(b, c[0], c[1], c[2]); }, "Condition X Y"},
      {"masked_fill", [](B b, C c) { return where(b, c[1], cast(b, c[2], c[0].dtype()), c[0]); }},
      {"cast", [](B b, C c) { return cast(b, c[0], dtype_attribute(c, c[0].dtype(), "out_dtype|dtype")); }},
      {"scale", scale_rule, "X ScaleTensor"},
      {"increment", [](B b, C c) { return add(b, c[0], c.real("value|step", 1)); }},
      {"clip", clip_rule, "X Min Max"},
      {"pow", [](B b, C c) { return binary(b, kPow, c[0], c.scalar(1, "y|factor", c[0].dtype(), 1)); },
       "X FactorTensor"},

      {"abs", unary_rule<kAbs>},
      {"sign", unary_rule<kSign>},
      {"floor", unary_rule<kFloor>},
      {"ceil", unary_rule<kCeil>},
      {"sqrt", unary_rule<kSqrt>},
      {"reciprocal", unary_rule<kReciprocal>},
      {"exp", unary_rule<kExp>},
      {"log", unary_rule<kLog>},
      {"erf", unary_rule<kErf>},
      {"sin", unary_rule<kSin>},
      {"cos", unary_rule<kCos>},
      {"tan", unary_rule<kTan>},
      {"asin", unary_rule<kAsin>},
      {"acos", unary_rule<kAcos>},
      {"atan", unary_rule<kAtan>},
      {"sinh", unary_rule<kSinh>},
      {"cosh", unary_rule<kCosh>},
      {"tanh", unary_rule<kTanh>},
      {"asinh", unary_rule<kAsinh>},
      {"acosh", unary_rule<kAcosh>},
      {"atanh", unary_rule<kAtanh>},
      {"sigmoid", unary_rule<kSigmoid>},
      {"relu", unary_rule<kRelu>},
      {"bitwise_not", unary_rule<kNot>},
      {"isnan|isnan_v2", unary_rule<kIsNan>},
      {"isinf|isinf_v2", unary_rule<kIsInf>},
      {"isfinite|isfinite_v2", [](B b, C c) { return is_finite(b, c[0]); }},
      {"round", round_rule},
      {"trunc", [](B b, C c) { return round_towards_zero(b, c[0]); }},
      {"square", [](B b, C c) { return mul(b, c[0], c[0]); }},
      {"rsqrt", [](B b, C c) { return unary(b, kReciprocal, unary(b, kSqrt, c[0])); }},
      {"log2", [](B b, C c) { return mul(b, unary(b, kLog, c[0]), std::numbers::log2e); }},
      {"log10", [](B b, C c) { return mul(b, unary(b, kLog, c[0]), std::numbers::log10e); }},
      {"log1p", [](B b, C c) { return log_one_plus(b, c[0]); }},
      {"expm1", [](B b, C c) { return exp_minus_one(b, c[0]); }},

      {"relu6", [](B b, C c) { return clip(b, c[0], 0, c.real("threshold", 6)); }},
      {"leaky_relu",
       [](B b, C c) { return leaky_relu(b, c[0], scalar(b, c[0].dtype(), c.real("negative_slope|alpha", 0.02))); }},
      {"prelu", prelu_rule, "X Alpha"},
      {"elu", [](B b, C c) { return elu(b, c[0], c.real("alpha", 1)); }},
      {"celu", celu_rule},
      {"selu", [](B b, C c) { return mul(b, elu(b, c[0], c.real("alpha")), c.real("scale")); }},
      {"gelu", [](B b, C c) { return unary(b, c.flag("approximate") ? kGeluTanh : kGelu, c[0]); }},
      {"swish|silu", [](B b, C c) { return mul(b, c[0], unary(b, kSigmoid, affine(b, c[0], c.real("beta", 1)))); }},
      {"mish", [](B b, C c) { return mul(b, c[0], unary(b, kTanh, unary(b, kSoftplus, c[0]))); }},
      {"hardswish|hard_swish", hard_swish_rule},
      {"hardsigmoid|hard_sigmoid",
       [](B b, C c) { return hard_sigmoid(b, c[0], c.real("slope", 0.2), c.real("offset", 0.5)); }},
      {"hardtanh|brelu", [](B b, C c) { return clip(b, c[0], c.real("t_min", 0), c.real("t_max", 24)); }},
      {"softplus", softplus_rule},
      {"softsign", [](B b, C c) { return divide(b, c[0], add(b, unary(b, kAbs, c[0]), 1.0)); }},
      {"logsigmoid", [](B b, C c) { return unary(b, kNeg, unary(b, kSoftplus, unary(b, kNeg, c[0]))); }},
      {"stanh", [](B b, C c) { return mul(b, unary(b, kTanh, mul(b, c[0], c.real("scale_a"))), c.real("scale_b")); }},
      {"tanh_shrink", [](B b, C c) { return sub(b, c[0], unary(b, kTanh, c[0])); }},
      {"softshrink", soft_shrink_rule},
      {"hardshrink|hard_shrink", hard_shrink_rule},
      {"thresholded_relu",
       [](B b, C c) { return keep_where(b, less_than(b, c.real("threshold", 1), c[0]), c[0], c.real("value", 0)); }},
  };
}

}  // namespace kiln::paddle
