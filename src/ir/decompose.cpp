// The composite ops, spelled out.
#include "ir/decompose.hpp"

#include <cmath>

#include "ir/compose.hpp"
#include "ir/recurrence.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

Value spell_softmax(Builder& b, const op::Softmax& softmax, Value x) {
  const Value shifted = sub(b, x, reduce(b, ReduceFn::kMax, x, {softmax.axis}, true));
  const Value powers = unary(b, UnaryFn::kExp, shifted);
  const auto total = [&](Value terms) { return reduce(b, ReduceFn::kSum, terms, {softmax.axis}, true); };
  if (!softmax.log) return divide(b, powers, total(powers));
  // The peak's term is 1, which would swallow a small rest: log(1 + r) = 2 atanh(r / (r + 2)).
  const Value peaks = cast(b, equal_to(b, shifted, 0.0), x.dtype());
  const Value rest = add(b, total(sub(b, powers, peaks)), sub(b, total(peaks), 1.0));
  const Value small = mul(b, unary(b, UnaryFn::kAtanh, divide(b, rest, add(b, rest, 2.0))), 2.0);
  return sub(b, shifted, where(b, less_than(b, rest, 0.5), small, unary(b, UnaryFn::kLog, add(b, rest, 1.0))));
}

Value spell_norm(Builder& b, const op::Norm& norm, const std::vector<Value>& in) {
  const Value centred = norm.rms ? in[0] : sub(b, in[0], reduce(b, ReduceFn::kMean, in[0], norm.axes, true));
  const Value variance = reduce(b, ReduceFn::kMean, mul(b, centred, centred), norm.axes, true);
  Value y = divide(b, centred, unary(b, UnaryFn::kSqrt, add(b, variance, norm.epsilon)));
  if (in.size() > 1) y = mul(b, y, in[1]);
  return in.size() > 2 ? add(b, y, in[2]) : y;
}

Value spell_attention(Builder& b, const op::Attention& attention, const std::vector<Value>& in) {
  const Dim heads = in[0].dim(2), queries = in[0].dim(1), keys = in[1].dim(1);
  const auto by_head = [&](Value x) {
    const Shape s = x.shape();
    if (s[2] != heads) {
      const Value shared = b.add(op::Expand{{s[0], s[1], s[2], floor_div(heads, s[2]), s[3]}}, {unsqueeze(b, x, {3})});
      x = reshape(b, shared, {s[0], s[1], heads, s[3]});
    }
    return transpose(b, x, {0, 2, 1, 3});
  };
  const Value q = by_head(in[0]), k = by_head(in[1]), v = by_head(in[2]);
  const bool is_narrow = q.dtype() != compute_type(q.dtype());
  const Program unrounded = is_narrow ? Program::cast(DType::kFloat32, DType::kFloat32) : Program();
  Value scores = mul(b, b.add(op::MatMul{true, unrounded}, {q, k}), attention.scale);
  if (const double cap = attention.softcap; cap > 0)
    scores = mul(b, unary(b, UnaryFn::kTanh, divide(b, scores, cap)), cap);
  if (in.size() > 3) {
    const Value bias = cast(b, in[3], scores.dtype());
    scores = add(b, scores, bias);
    if (attention.selects) scores = where(b, less_than(b, bias, attention.selected_bias), bias, scores);
  }
  const Value hidden = scalar(b, scores.dtype(), -INFINITY);
  if (attention.causal) {
    const Value query = unsqueeze(b, b.add(op::Iota{queries}), {1});
    const Value last_seen = add(b, query, dim_scalar(b, keys - queries));
    scores = where(b, less_than(b, last_seen, b.add(op::Iota{keys})), hidden, scores);
  }
  Value weights = is_narrow ? softmax(b, scores, 3) : spell_softmax(b, {3}, scores);
  if (attention.zero_hidden) {
    const Value all_hidden = equal_to(b, reduce(b, ReduceFn::kMax, scores, {3}, true), hidden);
    weights = where(b, all_hidden, scalar(b, scores.dtype(), 0), weights);
  }
  return transpose(b, b.add(op::MatMul{}, {cast(b, weights, v.dtype()), v}), {0, 2, 1, 3});
}

}  // namespace

Value decompose_half_attention(Builder& b, const op::Attention& attention, const std::vector<Value>& operands) {
  return spell_attention(b, attention, operands);
}

Value decompose(Builder& b, const Op& composite, const std::vector<Value>& operands) {
  if (const auto* recurrent = composite.as<op::Recurrent>()) return spell_recurrence(b, *recurrent, operands);
  const DType dtype = operands.at(0).dtype();
  std::vector<Value> wide;
  for (const Value operand : operands) wide.push_back(cast(b, operand, compute_type(dtype)));
  if (const auto* softmax = composite.as<op::Softmax>()) return cast(b, spell_softmax(b, *softmax, wide[0]), dtype);
  if (const auto* norm = composite.as<op::Norm>()) return cast(b, spell_norm(b, *norm, wide), dtype);
  if (const auto* attention = composite.as<op::Attention>())
    return cast(b, spell_attention(b, *attention, wide), dtype);
  fail("{} is not a composite op", composite.name());
}

}  // namespace kiln
