// Attention, whole or spelled out as exporters do, with masks, biases and caches.
#include <cmath>
#include <utility>

#include "random_graphs/generator.hpp"
#include "support/numeric.hpp"

namespace kiln::harness {
namespace {

/// Causal, perhaps within a window or a document. Some masks hide whole rows.
Value hidden_keys(Generator& g, const Dim& query_count, const Dim& key_count) {
  Model& m = g.m;
  const Value queries = unsqueeze(m, m.add(op::Iota{query_count}), {1}), keys = m.add(op::Iota{key_count});
  const Dim offset = g.chance(0.7) ? key_count - query_count : Dim(0);
  const Value last_seen = add(m, queries, dim_scalar(m, offset + g.one_of({-1, 0, 0, 0, 1, 20})));
  const Value is_late = less_than(m, last_seen, keys);
  if (g.chance(0.5)) return is_late;
  if (g.chance(0.6))
    return binary(m, BinaryFn::kOr, is_late, less_than(m, add(m, keys, g.one_of({3.0, 70.0})), last_seen));
  const Value document = m.input(kI64, {1}, {2, 100});
  return binary(m, BinaryFn::kOr, is_late, less_than(m, divide(m, keys, document), divide(m, queries, document)));
}

Value hiding_bias(Generator& g, Value hidden) {
  return where(g.m, hidden, scalar(g.m, g.dtype, -HUGE_VAL), scalar(g.m, g.dtype, 0));
}

/// Some fills hide nothing for good.
Value masked_scores(Generator& g, Value scores) {
  Model& m = g.m;
  const Value hidden = hidden_keys(g, scores.dim(-2), scores.dim(-1));
  // A finite fill would show a wholly hidden row its padding.
  const double fill = g.is_real ? -HUGE_VAL : g.one_of({-HUGE_VAL, lowest_of(g.dtype), -1e4, -1.0});
  if (g.chance(0.3)) return where(m, unary(m, UnaryFn::kNot, hidden), scores, scalar(m, g.dtype, fill));
  if (g.chance(0.6)) return where(m, hidden, scalar(m, g.dtype, fill), scores);
  // A large finite addend would drown the scores of a hidden row in rounding.
  return add(m, scores, hiding_bias(g, hidden));
}

/// [batch, heads, length, depth], with as many heads as the queries. Tiling them in the other order is a near miss.
Value repeated_heads(Generator& g, Value x, const Dim& heads) {
  if (x.dim(1) == heads || (x.dim(1) == 1 && g.chance(0.5))) return x;
  const int axis = g.chance(0.8) ? 2 : 1;
  Shape wide = x.shape();
  wide.insert(wide.begin() + axis, floor_div(heads, x.dim(1)));
  return reshape(g.m, expand(g.m, unsqueeze(g.m, x, {axis}), wide), {x.dim(0), heads, x.dim(2), x.dim(3)});
}

Value spelled_attention(Generator& g, Value q, Value k, Value v, Value bias, const op::Attention& like) {
  Model& m = g.m;
  const Shape outer = {q.dim(0), q.dim(2)};
  const bool merges_heads = !bias && k.dim(2) == q.dim(2) && g.chance(0.4), scales_first = g.chance(0.3);
  const auto by_head = [&](Value x) {
    const Value moved = repeated_heads(g, transpose(m, x, {0, 2, 1, 3}), q.dim(2));
    return merges_heads ? reshape(m, moved, {product(outer), x.dim(1), x.dim(3)}) : moved;
  };
  const Value queries = by_head(scales_first ? mul(m, q, like.scale) : q);
  Value scores = matmul(m, queries, move_axis(m, by_head(k), -1, -2));
  const bool may_hide = g.is_real || g.kind() == Kind::kStream;
  if (bias && !may_hide && g.chance(0.5)) scores = add(m, scores, std::exchange(bias, {}));
  if (!scales_first) scores = mul(m, scores, g.chance(0.9) ? like.scale : -like.scale);
  if (like.softcap > 0) scores = mul(m, unary(m, UnaryFn::kTanh, divide(m, scores, like.softcap)), like.softcap);
  if (bias) scores = add(m, bias, scores);
  const bool is_masked = g.chance(0.6);
  if (is_masked) scores = masked_scores(g, scores);
  // A softmax over the queries is a near miss. It would make long sums too large.
  Value weights = softmax(m, scores, g.is_real || g.chance(0.9) || g.has_long_tokens() ? -1 : -2);
  // As PyTorch zeroes the rows that are wholly hidden.
  if (is_masked || may_hide) weights = where(m, unary(m, UnaryFn::kIsNan, weights), scalar(m, g.dtype, 0), weights);
  if (!g.is_real && g.chance(0.1)) g.keep(weights);
  const Value mixed = reshape(m, matmul(m, weights, by_head(v)), {outer[0], outer[1], q.dim(1), v.dim(3)});
  return transpose(m, mixed, {0, 2, 1, 3});
}

/// A rotary embedding. A turn the other way is a near miss.
Value rotated(Generator& g, Value x, const Dim& first_position) {
  Model& m = g.m;
  const std::int64_t half = x.dim(3).value() / 2;
  // Positions repeat, so that 16 bits hold the angles.
  const Value counted = add(m, m.add(op::Iota{x.dim(1)}), dim_scalar(m, first_position));
  const Value positions = unsqueeze(m, cast(m, binary(m, BinaryFn::kMod, counted, 5.0), g.dtype), {1, 2});
  const Value angles = mul(m, positions, g.weight({2 * half}, 0.5));
  const Value low = narrow(m, x, 3, 0, half), high = narrow(m, x, 3, half, half);
  const Value turned = g.chance(0.8) ? concat(m, {unary(m, UnaryFn::kNeg, high), low}, 3)
                                     : concat(m, {high, unary(m, UnaryFn::kNeg, low)}, 3);
  return add(m, mul(m, x, unary(m, UnaryFn::kCos, angles)), mul(m, turned, unary(m, UnaryFn::kSin, angles)));
}

/// `fresh` after the earlier runs', in either layout. A past that is changed or read again cannot grow in place.
Value cached(Generator& g, Value fresh, bool heads_first) {
  Model& m = g.m;
  const int axis = heads_first ? 2 : 1;
  const auto turned = [&](Value x) { return heads_first ? transpose(m, x, {0, 2, 1, 3}) : x; };
  const Value added = turned(fresh);
  Shape shape = added.shape();
  shape[axis] = g.past();
  const Value past = m.input(g.dtype, shape);
  if (g.chance(0.05)) g.keep(unary(m, UnaryFn::kTanh, past));
  const Value kept = g.chance(0.95) ? past : mul(m, past, 0.5);
  const Value present = g.chance(0.95) ? concat(m, {kept, added}, axis) : concat(m, {added, kept}, axis);
  g.carry(past, present);
  if (g.chance(0.1)) g.keep(unary(m, UnaryFn::kTanh, present));
  return turned(present);
}

/// One that hides keys as a caller's mask does, or one that is computed from the tokens; or none.
Value attention_bias(Generator& g, Value q, Value k, bool is_cached) {
  Model& m = g.m;
  const Shape by_key = {q.dim(0), 1, 1, k.dim(1)};
  if (g.is_real) return hiding_bias(g, reshape(m, unary(m, UnaryFn::kNot, g.is_real), by_key));
  if (g.chance(0.4)) return {};
  if (is_cached && g.chance(0.7)) {
    const Value mask = m.input(kI64, {q.dim(0), g.total()}, {0, 4});
    return hiding_bias(g, reshape(m, equal_to(m, mask, 0.0), by_key));
  }
  const Value of_keys = reshape(m, narrow(m, narrow(m, k, 3, 0, 1), 2, 0, 1), by_key);
  if (g.chance(0.4)) return of_keys;
  // One term for each key and one for each query of each head, which together are as large as the scores.
  const Value of_queries = transpose(m, narrow(m, q, 3, 0, 1), {0, 2, 1, 3});
  if (g.chance(0.6)) return mul(m, of_keys, of_queries);
  // Relative positions, as DeBERTa looks them up.
  const Value distances = sub(m, unsqueeze(m, m.add(op::Iota{q.dim(1)}), {1}), m.add(op::Iota{k.dim(1)}));
  const Value places = clip(m, distances, 0, static_cast<double>(q.dim(3).value() - 1));
  const Shape scores = {q.dim(0), q.dim(2), q.dim(1), k.dim(1)};
  return add(m, m.add(op::GatherElements{3}, {transpose(m, q, {0, 2, 1, 3}), expand(m, places, scores)}), of_keys);
}

}  // namespace

void step_attention(Generator& g, const Item& item) {
  Model& m = g.m;
  Value x = item.value;
  if (x.rank() != 3 || !is_narrow(x.dim(2)) || (x.dim(1).min() > 80 && !g.has_tokens(x))) return;
  // Scores grow with the square of the input, and a steep softmax magnifies their rounding errors.
  if (!x.as<op::Input>()) x = unary(m, UnaryFn::kTanh, x);
  const bool is_cached = g.kind() == Kind::kStream && g.has_tokens(x) && g.chance(0.9);
  // The keys may be fewer than the queries, or none.
  const Value memory = !is_cached && !g.is_real && g.chance(0.3) ? slice(m, x, 1, 1, {}) : x;
  // Hopper's pipeline takes only what fills a quarter of the GPU.
  const bool fills_gpu = x.dim(1).min() > 256 && g.chance(0.4);
  const std::int64_t key_heads = fills_gpu ? 6 : g.between(1, 3), depth = fills_gpu ? 16
                                                                          : g.has_tokens(x)
                                                                              ? g.one_of({5, 8, 16, 32, 64})
                                                                              : g.one_of({1, 5, 8, 16, 32});
  const std::int64_t heads = key_heads * (fills_gpu && x.dim(0) == 1 ? 2 : key_heads < 3 ? g.one_of({1, 1, 2}) : 1);
  const bool rotates = depth % 2 == 0 && g.chance(0.3), heads_first = g.chance(0.6);
  const auto part = [&](Value from, std::int64_t count, bool turns) {
    const Value split = reshape(m, project(g, from, count * depth), {from.dim(0), from.dim(1), count, depth});
    return turns ? rotated(g, split, is_cached ? g.past() : Dim(0)) : split;
  };
  const Value q = part(x, heads, rotates);
  Value k = part(memory, key_heads, rotates), v = part(memory, key_heads, false);
  if (is_cached) k = cached(g, k, heads_first), v = cached(g, v, heads_first);
  Value bias = attention_bias(g, q, k, is_cached);
  g.spreads_nan = true;
  const op::Attention whole{g.one_of({0.5, 1.0}) / std::sqrt(depth), g.chance(0.4), true, g.chance(0.1) ? 2.0 : 0.0};
  Value mixed;
  if (g.chance(0.6)) {
    mixed = spelled_attention(g, q, k, v, bias, whole);
  } else {
    if (!bias && g.chance(0.6)) bias = hiding_bias(g, hidden_keys(g, q.dim(1), k.dim(1)));
    mixed = m.add(whole, bias ? std::vector{q, k, v, bias} : std::vector{q, k, v});
  }
  g.keep(reshape(m, mixed, {x.dim(0), x.dim(1), heads * depth}));
}

}  // namespace kiln::harness
