// Element-wise work and reductions. Steps that jump, such as comparisons, take only exact values.
#include <algorithm>
#include <numbers>

#include "random_graphs/generator.hpp"

namespace kiln::harness {
namespace {

void step_unary(Generator& g, const Item& x) {
  using enum UnaryFn;
  if (g.chance(0.5)) return g.keep(unary(g.m, g.one_of({kRelu, kRelu, kAbs, kNeg}), x.value), x.exact);
  g.keep(
      unary(g.m, g.one_of({kSigmoid, kTanh, kErf, kSin, kCos, kAtan, kAsinh, kSoftplus, kGelu, kGeluTanh}), x.value));
}

void step_partial_function(Generator& g, const Item& x) {
  using enum UnaryFn;
  const Value positive = add(g.m, unary(g.m, kAbs, x.value), 1.0);
  switch (g.between(0, 3)) {
    case 0:
      return g.keep(unary(g.m, g.one_of({kSqrt, kLog, kReciprocal}), positive));
    case 1:
      return g.keep(unary(g.m, kExp, unary(g.m, kNeg, positive)));
    case 2:
      return g.keep(divide(g.m, g.partner(x.value).value, positive));
    default:
      return g.keep(binary(g.m, BinaryFn::kPow, positive, g.one_of({-1.0, -0.5, 0.0, 0.5, 1.0, 2.0})));
  }
}

void step_binary(Generator& g, const Item& x) {
  using enum BinaryFn;
  const BinaryFn fn = g.one_of({kAdd, kAdd, kSub, kMul, kMul, kMin, kMax});
  const Item y = g.partner(x.value);
  const Value result = g.chance(0.5) ? binary(g.m, fn, x.value, y.value) : binary(g.m, fn, y.value, x.value);
  g.keep(result, x.exact && y.exact && (fn == kMin || fn == kMax));
}

/// The bounds may cross.
void step_clip(Generator& g, const Item& x) {
  const double low = g.number();
  g.keep(clip(g.m, x.value, low, g.number() + 1), x.exact);
}

/// Activations as exporters spell them, and near misses that a pass must not take for them.
void step_spelled_activation(Generator& g, const Item& item) {
  Model& m = g.m;
  const Value x = item.value;
  const auto usually = [&](double right) { return g.chance(0.8) ? right : right * 1.25; };
  switch (g.between(0, 4)) {
    case 0: {
      const Value gate = add(m, unary(m, UnaryFn::kErf, divide(m, x, usually(std::numbers::sqrt2))), usually(1));
      return g.keep(mul(m, mul(m, g.chance(0.9) ? x : g.partner(x).value, gate), usually(0.5)));
    }
    case 1: {
      const Value inner = add(m, x, mul(m, binary(m, BinaryFn::kPow, x, 3.0), usually(0.044715)));
      const Value gate = add(m, unary(m, UnaryFn::kTanh, mul(m, inner, usually(0.7978845608028654))), 1.0);
      if (g.chance(0.1)) g.keep(gate);
      return g.keep(mul(m, mul(m, x, 0.5), gate));
    }
    case 2:
      return g.keep(mul(m, x, unary(m, UnaryFn::kSigmoid, x)));
    case 3:
      return g.keep(mul(m, x, divide(m, clip(m, add(m, x, 3.0), 0, usually(6)), 6.0)));
    default: {
      const Value negative = less_than(m, x, 0.0);
      return g.keep(where(m, negative, mul(m, x, g.partner(x).value), x));
    }
  }
}

void step_select(Generator& g, const Item& x) {
  const Item y = g.partner(x.value);
  if (!x.exact || !y.exact) return;
  using enum BinaryFn;
  Value condition = binary(g.m, g.one_of({kLess, kLessEqual, kEqual}), x.value, y.value);
  if (g.chance(0.3)) condition = unary(g.m, UnaryFn::kNot, condition);
  if (g.chance(0.2))
    condition = binary(g.m, g.one_of({kAnd, kOr, kXor}), condition, unary(g.m, UnaryFn::kIsNan, x.value));
  if (g.chance(0.3)) g.keep(condition);
  const Item a = g.partner(x.value), b = g.partner(x.value);
  g.keep(where(g.m, condition, a.value, b.value), a.exact && b.exact);
}

void step_round(Generator& g, const Item& x) {
  using enum UnaryFn;
  if (!x.exact) return;
  if (g.chance(0.6)) return g.keep(unary(g.m, g.one_of({kFloor, kCeil, kRound, kSign}), x.value), true);
  const Value finite = where(g.m, unary(g.m, kIsNan, x.value), scalar(g.m, g.dtype, 0), x.value);
  g.keep(cast(g.m, cast(g.m, finite, g.one_of({kI32, kI64, kI8, kBool, kF16, kF64})), g.dtype), true);
}

/// Integers that no float holds.
void step_large_integers(Generator& g, const Item& x) {
  if (!x.exact) return;
  Model& m = g.m;
  const Value base = m.literal(Tensor::from_ints(kI64, {}, {(std::int64_t{1} << 60) + g.between(0, 999)}));
  Value large = add(m, cast(m, less_than(m, x.value, g.number()), kI64), base);
  using enum BinaryFn;
  large = binary(m, g.one_of({kAdd, kMul, kMin, kMax, kMod, kDiv, kXor}), large,
                 g.one_of({-3.0, -2.0, -1.0, 1.0, 2.0, 3.0}));
  const int axis = g.axis_of(large);
  if (g.chance(0.5)) large = reduce(m, g.one_of({ReduceFn::kSum, ReduceFn::kMax}), large, {axis}, true);
  if (g.chance(0.3)) large = m.add(op::Cumulate{ReduceFn::kSum, axis}, {large});
  g.keep(large);
  g.keep(cast(m, binary(m, kMod, large, 3.0), g.dtype), true);
}

void step_reduce(Generator& g, const Item& x) {
  using enum ReduceFn;
  const Ints axes = g.axes_of(x.value);
  const bool filled = std::all_of(axes.begin(), axes.end(), [&](auto axis) { return is_filled(x.value, axis); });
  const ReduceFn fn = filled ? g.one_of({kSum, kMean, kMean, kMin, kMax, kProd}) : kSum;
  const Value terms = fn == kProd  ? unary(g.m, UnaryFn::kCos, x.value)
                      : fn == kSum ? mul(g.m, x.value, 0.125)
                                   : x.value;
  g.keep(reduce(g.m, fn, terms, axes, g.chance(0.6)), x.exact && (fn == kMin || fn == kMax));
}

void step_cumulate(Generator& g, const Item& x) {
  g.keep(g.m.add(op::Cumulate{ReduceFn::kSum, g.axis_of(x.value), g.chance(0.5), g.chance(0.5)},
                 {mul(g.m, x.value, 0.25)}));
}

void step_rank(Generator& g, const Item& x) {
  const int axis = g.axis_of(x.value);
  if (!x.exact || !is_filled(x.value, axis)) return;
  const Value indices =
      g.chance(0.5)
          ? g.m.add(op::ArgReduce{axis, g.chance(0.5), g.chance(0.5)}, {x.value})
          : g.m.add_multi(op::TopK{axis, min(x.value.dim(axis), g.between(1, 9)), g.chance(0.5)}, {x.value})[1];
  if (g.chance(0.7)) g.keep(indices);
  g.keep(g.m.add(op::GatherElements{axis}, {x.value, indices}), true);
}

/// These overflow unless they are computed in their stable forms.
void step_steep(Generator& g, const Item& x) {
  if (!x.exact) return;
  const Value large = mul(g.m, x.value, 128.0);
  if (g.chance(0.5)) return g.keep(softmax(g.m, large, g.axis_of(large)));
  using enum UnaryFn;
  g.keep(mul(g.m, unary(g.m, g.one_of({kSoftplus, kSigmoid, kTanh, kGelu, kGeluTanh}), large), 1.0 / 128));
}

}  // namespace

std::vector<Step> arithmetic_steps() {
  return {step_unary,          step_unary,
          step_unary,          step_partial_function,
          step_binary,         step_binary,
          step_binary,         step_binary,
          step_clip,           step_spelled_activation,
          step_select,         step_round,
          step_reduce,         step_reduce,
          step_large_integers, step_rank,
          step_steep,          step_cumulate};
}

}  // namespace kiln::harness
