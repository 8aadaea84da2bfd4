// Softmax and norms, whole or spelled out as exporters do, and control flow.
#include <algorithm>
#include <memory>
#include <span>

#include "random_graphs/generator.hpp"

namespace kiln::harness {
namespace {

void step_softmax(Generator& g, const Item& x) {
  g.keep(softmax(g.m, x.value, g.chance(0.5) ? -1 : g.axis_of(x.value), g.chance(0.3)));
}

void step_spelled_softmax(Generator& g, const Item& item) {
  Model& m = g.m;
  const Value x = item.value;
  const int axis = g.axis_of(x);
  if (!is_filled(x, axis)) return;
  const Value shifted = sub(m, x, reduce(m, ReduceFn::kMax, x, {axis}, true)),
              powers = unary(m, UnaryFn::kExp, shifted);
  const Value total = reduce(m, ReduceFn::kSum, powers, g.chance(0.8) ? Ints{axis} : Ints{axis, 0}, true);
  if (g.chance(0.2)) g.keep(powers);
  g.keep(g.chance(0.7) ? divide(m, powers, total) : sub(m, shifted, unary(m, UnaryFn::kLog, total)));
}

/// A constant that is added in between is a near miss.
void step_log_probability(Generator& g, const Item& x) {
  Model& m = g.m;
  const Value logits = clip(m, x.value, -2, 2);
  Value shares =
      g.maybe_keep(g.chance(0.5) ? softmax(m, logits, g.axis_of(logits)) : unary(m, UnaryFn::kSigmoid, logits));
  if (g.chance(0.5)) shares = binary(m, g.one_of({BinaryFn::kMul, BinaryFn::kDiv, BinaryFn::kAdd}), shares, 0.5);
  if (g.chance(0.3)) shares = slice(m, shares, g.axis_of(shares), 1, {});
  g.keep(unary(m, UnaryFn::kLog, shares));
}

/// A large epsilon keeps a row that is nearly constant from magnifying rounding errors.
void step_norm(Generator& g, const Item& item) {
  Model& m = g.m;
  const Value x = item.value;
  const Ints axes = g.chance(0.5) ? Ints{x.rank() - 1} : g.axes_of(x);
  const double epsilon = g.one_of({0.125, 0.5});
  const bool rms = g.chance(0.3);
  if (g.chance(0.5)) {
    std::vector<Value> operands = {x};
    for (std::int64_t more = g.between(0, 2); more > 0; --more) operands.push_back(g.partner(x).value);
    return g.keep(m.add(op::Norm{axes, epsilon, rms}, operands));
  }
  if (!std::all_of(axes.begin(), axes.end(), [&](auto axis) { return is_filled(x, axis); })) return;
  const Ints mean_axes = g.chance(0.9) ? axes : Ints{axes[0]};
  const Value centred = rms ? x : sub(m, x, reduce(m, ReduceFn::kMean, x, mean_axes, true));
  const Value squares = g.chance(0.5) ? mul(m, centred, centred) : binary(m, BinaryFn::kPow, centred, 2.0);
  const Value deviation = unary(m, UnaryFn::kSqrt, add(m, reduce(m, ReduceFn::kMean, squares, axes, true), epsilon));
  if (g.chance(0.2)) g.keep(g.chance(0.5) ? centred : deviation);
  g.keep(g.chance(0.5) ? divide(m, centred, deviation) : mul(m, centred, unary(m, UnaryFn::kReciprocal, deviation)));
}

/// As Keras writes it: x * k + (bias - mean * k).
void step_distributed_norm(Generator& g, const Item& item) {
  Model& m = g.m;
  const Value x = item.value;
  if (!is_filled(x, x.rank() - 1)) return;
  const auto mean_of = [&](Value terms) { return reduce(m, ReduceFn::kMean, terms, {-1}, true); };
  const Value mean = mean_of(x), centred = sub(m, x, mean);
  const Value deviation = unary(m, UnaryFn::kSqrt, add(m, mean_of(mul(m, centred, centred)), 0.5));
  const Value k = mul(m, unary(m, UnaryFn::kReciprocal, deviation), g.partner(x).value);
  g.keep(add(m, mul(m, x, k), sub(m, g.partner(x).value, mul(m, mean, g.chance(0.8) ? k : deviation))));
}

void step_group_norm(Generator& g, const Item& item) {
  const Value x = item.value;
  const std::int64_t groups = g.one_of({1, 2, 4});
  if (x.rank() < 3 || !is_narrow(x.dim(1)) || x.dim(1).value() % groups != 0) return;
  const Dim rest = floor_div(x.dim(1), groups) * product(std::span(x.shape()).subspan(2));
  std::vector<Value> operands = {reshape(g.m, x, {x.dim(0), groups, rest})};
  if (g.chance(0.5)) operands.push_back(g.weight({groups, 1}));
  g.keep(reshape(g.m, g.m.add(op::Norm{{2}, 0.25}, operands), x.shape()));
}

void step_if(Generator& g, const Item& x) {
  if (!x.exact) return;
  const auto branch = [&] {
    Builder b = g.m.nested();
    const Value scaled = mul(b, b.input("x", x.value.type()), g.number());
    b.output("y", unary(b, g.one_of({UnaryFn::kRelu, UnaryFn::kTanh}), scaled));
    return std::make_shared<const Graph>(std::move(b).finish());
  };
  const Value any = reduce(g.m, ReduceFn::kMax, less_than(g.m, x.value, -1.9), axis_range(0, x.value.rank()), false);
  g.keep(g.m.add(op::If{branch(), branch(), {x.value.type()}}, {any, x.value}));
}

void step_loop(Generator& g, const Item& x) {
  const Value invariant = g.partner(x.value).value, start = add(g.m, x.value, invariant);
  const std::int64_t count = g.between(0, 3);
  Builder body = g.m.nested();
  body.input("iteration", {kI64, {}});
  body.output("again", body.input("goes_on", {kBool, {}}));
  const Value state = body.input("state", start.type());
  const Value next = unary(body, UnaryFn::kSin, add(body, state, body.input("invariant", invariant.type())));
  body.output("next", body.add(op::Expand{start.shape()}, {next}));
  const op::Loop loop{std::make_shared<const Graph>(std::move(body).finish()), 1, {start.type()}};
  g.keep(g.m.add(loop, {scalar(g.m, kI64, static_cast<double>(count)), scalar(g.m, kBool, 1), start, invariant}));
}

}  // namespace

std::vector<Step> composite_steps() {
  return {step_softmax,   step_spelled_softmax,  step_norm,           step_norm,
          step_norm,      step_distributed_norm, step_group_norm,     step_attention,
          step_attention, step_attention,        step_attention,      step_if,
          step_loop,      step_recurrent,        step_log_probability};
}

}  // namespace kiln::harness
