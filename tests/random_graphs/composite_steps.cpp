// Softmax, norms and attention, whole or spelled out as exporters do, and control flow.
#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <utility>

#include "random_graphs/generator.hpp"
#include "support/numeric.hpp"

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

/// Some masks hide whole rows, and some hide nothing for good.
Value masked_scores(Generator& g, Value scores) {
  Model& m = g.m;
  const Value queries = m.add(op::Iota{scores.dim(-2)}), keys = m.add(op::Iota{scores.dim(-1)});
  const Value last_seen = add(m, queries, static_cast<double>(g.between(-1, 1)));
  Value hidden = less_than(m, unsqueeze(m, last_seen, {1}), keys);
  if (g.chance(0.3)) {
    const Value is_too_early = less_than(m, add(m, keys, 3.0), unsqueeze(m, last_seen, {1}));
    hidden = binary(m, BinaryFn::kOr, hidden, is_too_early);
  }
  const Value fill = scalar(m, g.dtype, g.one_of({-HUGE_VAL, lowest_of(g.dtype), -1e4, -1.0}));
  if (g.chance(0.3)) return where(m, unary(m, UnaryFn::kNot, hidden), scores, fill);
  if (g.chance(0.6)) return where(m, hidden, fill, scores);
  // A large finite addend would drown the scores of a hidden row in rounding.
  return add(m, scores, where(m, hidden, scalar(m, g.dtype, -HUGE_VAL), scalar(m, g.dtype, 0)));
}

Value spelled_attention(Generator& g, Value q, Value k, Value v, Value bias, double scale) {
  Model& m = g.m;
  const Shape outer = {q.dim(0), q.dim(2)};
  const bool merges_heads = !bias && k.dim(2) == q.dim(2) && g.chance(0.4), scales_first = g.chance(0.3);
  const auto by_head = [&](Value x) {
    const Value moved = transpose(m, x, {0, 2, 1, 3});
    return merges_heads ? reshape(m, moved, {product(outer), x.dim(1), x.dim(3)}) : moved;
  };
  Value scores = matmul(m, by_head(scales_first ? mul(m, q, scale) : q), move_axis(m, by_head(k), -1, -2));
  if (bias && g.chance(0.5)) scores = add(m, scores, std::exchange(bias, {}));
  if (!scales_first) scores = mul(m, scores, g.chance(0.9) ? scale : -scale);
  if (bias) scores = add(m, bias, scores);
  const bool is_masked = g.chance(0.6);
  if (is_masked) scores = masked_scores(g, scores);
  Value weights = softmax(m, scores, g.chance(0.9) ? -1 : -2);
  // As PyTorch zeroes the rows that are wholly hidden.
  if (is_masked) weights = where(m, unary(m, UnaryFn::kIsNan, weights), scalar(m, g.dtype, 0), weights);
  if (g.chance(0.1)) g.keep(weights);
  const Value mixed = reshape(m, matmul(m, weights, by_head(v)), {outer[0], outer[1], q.dim(1), v.dim(3)});
  return transpose(m, mixed, {0, 2, 1, 3});
}

void step_attention(Generator& g, const Item& item) {
  Model& m = g.m;
  const Value x = item.value;
  if (x.rank() != 3 || !is_narrow(x.dim(2)) || x.dim(1).min() > 80) return;
  // The keys may be fewer than the queries, or none.
  const Value memory = g.chance(0.3) ? slice(m, x, 1, 1, {}) : x;
  const std::int64_t heads = g.between(1, 3), key_heads = g.chance(0.2) ? 1 : heads,
                     depth = g.one_of({1, 5, 8, 16, 32});
  const auto part = [&](Value from, std::int64_t count) {
    return reshape(m, project(g, from, count * depth), {from.dim(0), from.dim(1), count, depth});
  };
  const Value q = part(x, heads), k = part(memory, key_heads), v = part(memory, key_heads);
  const double scale = g.one_of({0.5, 1.0}) / std::sqrt(depth);
  Value bias = g.chance(0.5) ? reshape(m, narrow(m, memory, 2, 0, 1), {x.dim(0), 1, 1, memory.dim(1)}) : Value();
  // One term for each key and one for each query of each head, which together are as large as the scores.
  if (bias && g.chance(0.4)) bias = mul(m, bias, transpose(m, narrow(m, q, 3, 0, 1), {0, 2, 1, 3}));
  g.spreads_nan = true;
  const op::Attention whole{scale, g.chance(0.4), true};
  const Value mixed = g.chance(0.7) ? spelled_attention(g, q, k, v, bias, scale)
                                    : m.add(whole, bias ? std::vector{q, k, v, bias} : std::vector{q, k, v});
  g.keep(reshape(m, mixed, {x.dim(0), x.dim(1), heads * depth}));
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
  return {step_softmax,    step_spelled_softmax, step_norm,      step_norm,      step_norm,      step_distributed_norm,
          step_group_norm, step_attention,       step_attention, step_attention, step_attention, step_if,
          step_loop};
}

}  // namespace kiln::harness
