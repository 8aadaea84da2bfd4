// The layers of transformers and of streaming models, on [batch, length, features].
#include <cmath>

#include "ir/recurrence.hpp"
#include "random_graphs/generator.hpp"

namespace kiln::harness {
namespace {

bool has_features(Value x) { return x.rank() >= 2 && is_narrow(x.dim(-1)); }

Value normalised_features(Generator& g, Value x) {
  std::vector<Value> operands = {x};
  for (std::int64_t more = g.between(1, 2); more > 0; --more)
    operands.push_back(g.chance(0.9) ? g.weight({x.dim(-1).value()}) : unary(g.m, UnaryFn::kTanh, g.partner(x).value));
  return g.m.add(op::Norm{{x.rank() - 1}, 0.125, g.chance(0.5)}, operands);
}

/// Two dense layers with a norm before or after them. The first may be gated, by a twin or by its own other half.
void step_feed_forward(Generator& g, const Item& item) {
  Model& m = g.m;
  const Value x = item.value;
  if (!has_features(x)) return;
  const bool normalises_first = g.chance(0.5);
  const Value entry = normalises_first ? g.maybe_keep(normalised_features(g, x)) : x;
  const std::int64_t hidden = g.one_of({40, 64, 128, 256});
  // A flat and bounded gate does not magnify rounding errors.
  const auto as_gate = [&](Value y) { return unary(m, g.one_of({UnaryFn::kTanh, UnaryFn::kSigmoid}), mul(m, y, 0.5)); };
  Value inner;
  if (g.chance(0.4)) {
    const Value hidden_sums = project(g, entry, hidden);
    inner = unary(m, g.one_of({UnaryFn::kGelu, UnaryFn::kSigmoid}), hidden_sums);
  } else if (g.chance(0.5)) {
    const Value gate = as_gate(project(g, entry, hidden));
    inner = mul(m, g.maybe_keep(project(g, entry, hidden)), gate);
  } else {
    const std::vector<Value> halves = split(m, g.maybe_keep(project(g, entry, 2 * hidden)), -1, {hidden, hidden});
    const std::int64_t gating = g.between(0, 1);
    inner = mul(m, as_gate(halves[gating]), halves[1 - gating]);
  }
  const Value sum = add(m, x, project(g, g.maybe_keep(inner), x.dim(-1).value()));
  g.keep(normalises_first ? sum : normalised_features(g, g.maybe_keep(sum)));
}

void step_mixed_features(Generator& g, const Item& item) {
  if (!has_features(item.value)) return;
  const Value y = project(g, item.value, g.width());
  g.keep(g.chance(0.2) ? softmax(g.m, y, -1) : add(g.m, y, g.partner(y).value));
}

/// A table of words, which may also be the weights of the last layer.
void step_embedding(Generator& g, const Item& item) {
  Model& m = g.m;
  const Value x = item.value;
  if (x.rank() != 3 || !g.has_tokens(x) || !has_features(x)) return;
  const std::int64_t words = g.one_of({40, 131, 256}), features = x.dim(2).value();
  const Value table =
      g.packs_weights ? packed_rows(g, words, features) : random_weights(g, {words, features}, features, 0);
  const Value ids = m.input(g.one_of({kI32, kI64}), {x.dim(0), x.dim(1)}, {0, static_cast<double>(words - 1)});
  const Value sum = add(m, x, mul(m, gather(m, table, ids, 0), std::sqrt(features) / 2));
  g.keep(sum);
  if (g.chance(0.5)) g.keep(m.add(op::MatMul{true}, {normalised_features(g, sum), table}));
}

/// A sum or a convolution over the real tokens, for which an encoder must put them back in their places.
void step_across_tokens(Generator& g, const Item& item) {
  Model& m = g.m;
  Value x = item.value;
  if (x.rank() != 3 || !g.has_tokens(x) || !has_features(x)) return;
  if (g.is_real) x = mul(m, x, unsqueeze(m, cast(m, g.is_real, g.dtype), {2}));
  if (g.chance(0.5)) return g.keep(mul(m, reduce(m, ReduceFn::kSum, x, {1}, false), 0.03125));
  const std::int64_t features = x.dim(2).value();
  g.spreads_nan = true;
  g.keep(m.add(op::Conv{{{1}, {1}, {1}, {1}}, features}, {x, random_weights(g, {features, 3, 1}, 3, 0)}));
}

/// The last samples of the run before, which a convolution needs.
void step_carried_samples(Generator& g, const Item& item) {
  Model& m = g.m;
  const Value x = item.value;
  if (x.rank() != 3 || !g.has_tokens(x) || !has_features(x)) return;
  const std::int64_t reach = g.between(1, 3), features = x.dim(2).value();
  const Value before = m.input(g.dtype, {x.dim(0), reach, features}), all = concat(m, {before, x}, 1);
  g.carry(before, narrow(m, all, 1, x.dim(1), reach));
  const Value filters = random_weights(g, {g.width(), reach + 1, features}, (reach + 1) * features, 0);
  g.spreads_nan = true;
  g.keep(m.add(op::Conv{Window::plain(1)}, {all, filters}));
}

/// Two states that are both read after they are replaced. One may be the other's next value, or its own.
void step_carried_pair(Generator& g, const Item& item) {
  Model& m = g.m;
  if (!g.has_tokens(item.value) || item.value.rank() != 3 || !has_features(item.value)) return;
  const Value last = narrow(m, item.value, 1, item.value.dim(1) - 1, 1);
  const Value first = m.input(g.dtype, last.shape()), second = m.input(g.dtype, last.shape());
  g.carry(first, g.chance(0.3) ? last : g.maybe_keep(add(m, mul(m, first, 0.5), last)));
  g.carry(second, g.chance(0.8) ? first : second);
  g.keep(add(m, item.value, sub(m, first, second)));
}

}  // namespace

void step_recurrent(Generator& g, const Item& item) {
  Model& m = g.m;
  if (item.value.rank() != 3 || !has_features(item.value) || g.is_real) return;
  const bool is_carried = g.kind() == Kind::kStream && g.has_tokens(item.value);
  const Value x = transpose(m, item.value, {1, 0, 2});
  using enum RecurrentCell;
  const op::Recurrent layer{g.one_of({kTanh, kRelu, kGru, kGru, kLstm, kLstm}), g.chance(0.2)};
  const std::int64_t directions = layer.reverse ? 1 : g.between(1, 2), hidden = g.one_of({1, 5, 16, 33}),
                     width = gate_count(layer.cell) * hidden, states = state_count(layer.cell);
  const Dim &steps = x.dim(0), &batch = x.dim(1);
  const Shape state_shape = {states, batch, directions, hidden};
  const Value state =
      is_carried ? m.input(g.dtype, state_shape) : expand(m, g.weight({states, 1, directions, hidden}), state_shape);
  const Value gates = reshape(m, project(g, x, directions * width), {steps, batch, directions, width});
  // Small recurrent weights let each step's rounding errors fade.
  const Value weights = g.weight({directions, width, hidden}, 0.5 / std::sqrt(hidden));
  std::vector<Value> operands = {gates, weights, g.weight({directions, width}, 0.5), state};
  if (g.chance(0.3))
    operands.push_back(minimum(m, expand(m, m.input(kI64, {1}, {0, 9}), {batch}), dim_scalar(m, steps)));
  const Value all = m.add(layer, operands), last = narrow(m, all, 0, steps, states);
  g.spreads_nan = true;
  if (is_carried) g.carry(state, last);
  g.maybe_keep(last);
  g.keep(transpose(m, reshape(m, narrow(m, all, 0, 0, steps), {steps, batch, directions * hidden}), {1, 0, 2}));
}

std::vector<Step> token_steps() {
  return {step_attention,    step_attention,      step_attention, step_feed_forward,  step_feed_forward,
          step_feed_forward, step_mixed_features, step_embedding, step_across_tokens, step_recurrent};
}

std::vector<Step> stream_steps() {
  return {step_attention, step_attention, step_attention, step_recurrent, step_carried_samples, step_carried_pair};
}

}  // namespace kiln::harness
