// Element-wise ops and reductions. Comparisons and indices come out in their operand's type, as MXNet has no bools.
#include <numbers>

#include "readers/mxnet/rules.hpp"

namespace kiln::mxnet {
namespace {

enum BinaryForm { kPlain = 0, kSwapped = 1, kNegated = 2, kOnTruths = 4 };

/// The second operand is a tensor, or the attribute "scalar".
Value apply_binary_form(Builder& b, const Call& c, BinaryFn fn, int form) {
  Value x = c[0], y = c.optional(1) ? c[1] : scalar(b, x.dtype(), c.real("scalar"));
  if (form & kOnTruths) x = cast(b, x, DType::kBool), y = cast(b, y, DType::kBool);
  if (form & kSwapped) std::swap(x, y);
  Value result = binary(b, fn, x, y);
  if (fn == BinaryFn::kMod && is_float(x.dtype()))
    result = keep_where(b, logical_not(b, equal_to(b, y, 0.0)), result, 0);
  return cast(b, form & kNegated ? logical_not(b, result) : result, c[0].dtype());
}

template <BinaryFn kFn, int kForm = kPlain>
Value binary_rule(Builder& b, const Call& c) {
  return apply_binary_form(b, c, kFn, kForm);
}

Value softsign(Builder& b, Value x) { return divide(b, x, add(b, unary(b, UnaryFn::kAbs, x), 1.0)); }

Value activation_rule(Builder& b, const Call& c) {
  const std::string kind = c.text("act_type");
  if (kind == "relu") return unary(b, UnaryFn::kRelu, c[0]);
  if (kind == "sigmoid") return unary(b, UnaryFn::kSigmoid, c[0]);
  if (kind == "tanh") return unary(b, UnaryFn::kTanh, c[0]);
  if (kind == "softrelu") return unary(b, UnaryFn::kSoftplus, c[0]);
  if (kind == "softsign") return softsign(b, c[0]);
  unsupported(format("act_type '{}'", kind));
}

Value leaky_relu_rule(Builder& b, const Call& c) {
  const std::string kind = c.text("act_type", "leaky");
  const Value x = c[0];
  if (kind == "leaky") return leaky_relu(b, x, scalar(b, x.dtype(), c.real("slope", 0.25)));
  if (kind == "prelu")
    return leaky_relu(b, x, c[1].rank() == 1 && x.rank() > 1 ? along_axis(b, c[1], 1, x.rank()) : c[1]);
  if (kind == "rrelu")
    return leaky_relu(b, x, scalar(b, x.dtype(), (c.real("lower_bound", 0.125) + c.real("upper_bound", 0.334)) / 2));
  if (kind == "elu") return elu(b, x, c.real("slope", 0.25));
  if (kind == "selu") return selu(b, x);
  if (kind == "gelu") return unary(b, UnaryFn::kGelu, x);
  unsupported(format("act_type '{}'", kind));
}

/// Ties go down.
Value rint_rule(Builder& b, const Call& c) {
  const Value below = unary(b, UnaryFn::kFloor, c[0]), above = unary(b, UnaryFn::kCeil, c[0]);
  return where(b, less_than(b, sub(b, above, c[0]), sub(b, c[0], below)), above, below);
}

Value clip_rule(Builder& b, const Call& c) {
  if (c.real("a_min") > c.real("a_max")) unsupported("an a_min above a_max");
  return clip(b, c[0], c.real("a_min"), c.real("a_max"));
}

Value hypot_rule(Builder& b, const Call& c) {
  const Value square = mul(b, c[0], c[0]);
  return unary(b, UnaryFn::kSqrt, add(b, square, mul(b, c[1], c[1])));
}

Value where_rule(Builder& b, const Call& c) {
  const Value condition = cast(b, c[0], DType::kBool);
  return where(b, c[0].rank() == 1 ? along_axis(b, condition, 0, c[1].rank()) : condition, c[1], c[2]);
}

Values widest_cast_rule(Builder& b, const Call& c) {
  Values values = c.all();
  DType chosen = values[0].dtype();
  for (const Value value : values) {
    if ((size_of(value.dtype()) > size_of(chosen)) != c.flag("cast_narrow")) chosen = value.dtype();
  }
  for (Value& value : values) value = cast(b, value, chosen);
  return values;
}

/// MXNet has no scalars either.
Value at_least_vector(Builder& b, Value x) { return x.rank() == 0 ? reshape(b, x, {1}) : x; }

Ints reduced_axes(const Call& c) {
  Ints listed = axes_or_all(c[0], c.integers("axis"));
  if (!c.flag("exclude") || c.integers("axis").empty()) return listed;
  Ints others = axis_range(0, c[0].rank());
  std::erase_if(others, [&](std::int64_t axis) { return std::binary_search(listed.begin(), listed.end(), axis); });
  return others;
}

template <ReduceFn kFn>
Value reduce_rule(Builder& b, const Call& c) {
  return at_least_vector(b, reduce(b, kFn, c[0], reduced_axes(c), c.flag("keepdims")));
}

Value norm_rule(Builder& b, const Call& c) {
  const Value norm = vector_norm(b, c[0], reduced_axes(c), c.real("ord", 2), 0, c.flag("keepdims"));
  return at_least_vector(b, norm);
}

Value cumsum_rule(Builder& b, const Call& c) {
  const Value x = cast(b, c.has("axis") ? c[0] : reshape_inferred(b, c[0], {-1}), dtype_attribute(c, c[0].dtype()));
  return b.add(op::Cumulate{ReduceFn::kSum, normalize_axis(c.integer("axis", 0), x.rank())}, {x});
}

Value arg_extreme_rule(Builder& b, const Call& c) {
  const bool by_channel = c.type() == "argmax_channel", whole = !by_channel && !c.has("axis");
  const Value x = whole ? reshape_inferred(b, c[0], {-1}) : c[0];
  const int axis = normalize_axis(c.integer("axis", by_channel), x.rank());
  const Value index = cast(b, b.add(op::ArgReduce{axis, c.type() != "argmin"}, {x}), x.dtype());
  if (whole) return reshape(b, index, Shape(c.flag("keepdims") ? c[0].rank() : 1, 1));
  return c.flag("keepdims") ? index : at_least_vector(b, squeeze(b, index, {axis}));
}

Values sorting_rule(Builder& b, const Call& c) {
  const bool is_top = c.type() == "topk";
  const std::string wanted = is_top ? c.text("ret_typ", "indices") : c.type() == "sort" ? "value" : "indices";
  const Value x = c.flag("axis_is_none") ? reshape_inferred(b, c[0], {-1}) : c[0];
  const int axis = normalize_axis(c.integer("axis", -1), x.rank());
  const Dim count = is_top && c.integer("k", 1) > 0 ? Dim(c.integer("k", 1)) : x.dim(axis);
  const Values top = b.add_multi(op::TopK{axis, count, !c.flag("is_ascend", !is_top)}, {x});
  const Value indices = cast(b, top[1], dtype_attribute(c));
  if (wanted == "mask") unsupported("ret_typ 'mask'");
  return wanted == "indices" ? Values{indices} : Values{top[0], indices};
}

}  // namespace

DType dtype_attribute(const Call& c, DType fallback) {
  if (!c.has("dtype")) return fallback;
  const std::optional<DType> dtype = parse_dtype(c.text("dtype"));
  if (!dtype) unsupported(format("dtype '{}'", c.text("dtype")));
  return *dtype;
}

std::vector<Rule> arithmetic_rules() {
  using enum UnaryFn;
  using enum BinaryFn;
  using B = Builder&;
  using C = const Call&;
  return {
      {"elemwise_add|_Plus|_plus|_add|_grad_add|broadcast_add|broadcast_plus|_plus_scalar|_PlusScalar",
       binary_rule<kAdd>},
      {"elemwise_sub|_Minus|_minus|_sub|broadcast_sub|broadcast_minus|_minus_scalar|_MinusScalar", binary_rule<kSub>},
      {"elemwise_mul|_Mul|_mul|broadcast_mul|_mul_scalar|_MulScalar", binary_rule<kMul>},
      {"elemwise_div|_Div|_div|broadcast_div|_div_scalar|_DivScalar", binary_rule<kDiv>},
      {"_power|_Power|broadcast_power|_power_scalar|_PowerScalar", binary_rule<kPow>},
      {"_mod|broadcast_mod|_mod_scalar", binary_rule<kMod>},
      {"_maximum|_Maximum|broadcast_maximum|_maximum_scalar|_MaximumScalar", binary_rule<kMax>},
      {"_minimum|_Minimum|broadcast_minimum|_minimum_scalar|_MinimumScalar", binary_rule<kMin>},
      {"_rminus_scalar|_RMinusScalar", binary_rule<kSub, kSwapped>},
      {"_rdiv_scalar|_RDivScalar", binary_rule<kDiv, kSwapped>},
      {"_rpower_scalar|_RPowerScalar", binary_rule<kPow, kSwapped>},
      {"_rmod_scalar", binary_rule<kMod, kSwapped>},
      {"_equal|broadcast_equal|_equal_scalar", binary_rule<kEqual>},
      {"_not_equal|broadcast_not_equal|_not_equal_scalar", binary_rule<kEqual, kNegated>},
      {"_lesser|broadcast_lesser|_lesser_scalar", binary_rule<kLess>},
      {"_lesser_equal|broadcast_lesser_equal|_lesser_equal_scalar", binary_rule<kLessEqual>},
      {"_greater|broadcast_greater|_greater_scalar", binary_rule<kLess, kSwapped>},
      {"_greater_equal|broadcast_greater_equal|_greater_equal_scalar", binary_rule<kLessEqual, kSwapped>},
      {"_logical_and|broadcast_logical_and|_logical_and_scalar", binary_rule<kAnd, kOnTruths>},
      {"_logical_or|broadcast_logical_or|_logical_or_scalar", binary_rule<kOr, kOnTruths>},
      {"_logical_xor|broadcast_logical_xor|_logical_xor_scalar", binary_rule<kXor, kOnTruths>},
      {"logical_not", [](B b, C c) { return cast(b, logical_not(b, c[0]), c[0].dtype()); }},
      {"add_n|ElementWiseSum", [](B b, C c) { return sum_of(b, c.all()); }},
      {"_hypot|broadcast_hypot", hypot_rule},
      {"where", where_rule},

      {"abs", unary_rule<kAbs>},
      {"negative", unary_rule<kNeg>},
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
      {"arcsin", unary_rule<kAsin>},
      {"arccos", unary_rule<kAcos>},
      {"arctan", unary_rule<kAtan>},
      {"sinh", unary_rule<kSinh>},
      {"cosh", unary_rule<kCosh>},
      {"tanh", unary_rule<kTanh>},
      {"arcsinh", unary_rule<kAsinh>},
      {"arccosh", unary_rule<kAcosh>},
      {"arctanh", unary_rule<kAtanh>},
      {"sigmoid|LogisticRegressionOutput", unary_rule<kSigmoid>},
      {"relu", unary_rule<kRelu>},
      {"round", [](B b, C c) { return round_half_away(b, c[0]); }},
      // MXNet's rint takes ties down.
      {"rint", rint_rule},
      {"trunc|fix", [](B b, C c) { return round_towards_zero(b, c[0]); }},
      {"cbrt", [](B b, C c) { return cube_root(b, c[0]); }},
      {"rcbrt", [](B b, C c) { return unary(b, kReciprocal, cube_root(b, c[0])); }},
      {"degrees", [](B b, C c) { return mul(b, c[0], 180 / std::numbers::pi); }},
      {"radians", [](B b, C c) { return mul(b, c[0], std::numbers::pi / 180); }},
      {"square", [](B b, C c) { return mul(b, c[0], c[0]); }},
      {"rsqrt", [](B b, C c) { return unary(b, kReciprocal, unary(b, kSqrt, c[0])); }},
      {"log2", [](B b, C c) { return mul(b, unary(b, kLog, c[0]), std::numbers::log2e); }},
      {"log10", [](B b, C c) { return mul(b, unary(b, kLog, c[0]), std::numbers::log10e); }},
      {"log1p", [](B b, C c) { return log_one_plus(b, c[0]); }},
      {"expm1", [](B b, C c) { return exp_minus_one(b, c[0]); }},
      {"softsign", [](B b, C c) { return softsign(b, c[0]); }},
      {"hard_sigmoid", [](B b, C c) { return hard_sigmoid(b, c[0], c.real("alpha", 0.2), c.real("beta", 0.5)); }},
      {"clip", clip_rule},
      {"Activation", activation_rule},
      {"LeakyReLU", leaky_relu_rule},
      {"Cast|cast|amp_cast", [](B b, C c) { return cast(b, c[0], dtype_attribute(c)); }},
      {"amp_multicast", widest_cast_rule},

      {"sum|sum_axis", reduce_rule<ReduceFn::kSum>},
      {"mean", reduce_rule<ReduceFn::kMean>},
      {"prod", reduce_rule<ReduceFn::kProd>},
      {"max|max_axis", reduce_rule<ReduceFn::kMax>},
      {"min|min_axis", reduce_rule<ReduceFn::kMin>},
      {"cumsum|_np_cumsum", cumsum_rule},
      {"norm", norm_rule},
      {"argmax|argmin|argmax_channel", arg_extreme_rule},
      {"topk|sort|argsort", sorting_rule},
  };
}

}  // namespace kiln::mxnet
