// Recurrent layers, with cuDNN's gate order and formulas, which both frameworks follow.
#include <utility>

#include "readers/dataflow/layers.hpp"
#include "readers/subgraphs.hpp"

namespace kiln::dataflow {
namespace {

/// Up to this fixed length the steps are written out, so that they fuse and replay as one graph. Else they are a Loop.
constexpr std::int64_t kLongestUnrolled = 64;

Value project(Builder& b, Value x, Value weights, Value bias) {
  return add(b, b.add(op::MatMul{true}, {x, weights}), bias);
}

/// What every step reads: the inputs' share of the gates [T, N, gates * hidden], the hidden weights and their bias, and
/// optionally which steps count [T, N, 1].
enum Invariant { kGates, kWeights, kBias, kCounts };

Values advance_cell(Builder& b, Cell cell, Value from_input, Value from_hidden, const Values& state) {
  const auto sigmoid = [&](Value x) { return unary(b, UnaryFn::kSigmoid, x); };
  const auto tanh = [&](Value x) { return unary(b, UnaryFn::kTanh, x); };
  if (cell == Cell::kGru) {
    const Values x = split_evenly(b, from_input, 1, 3), h = split_evenly(b, from_hidden, 1, 3);
    const Value reset = sigmoid(add(b, x[0], h[0])), update = sigmoid(add(b, x[1], h[1]));
    const Value fresh = tanh(add(b, x[2], mul(b, reset, h[2])));
    return {add(b, fresh, mul(b, update, sub(b, state[0], fresh)))};
  }
  const Value sums = add(b, from_hidden, from_input);
  if (cell != Cell::kLstm) return {unary(b, cell == Cell::kRelu ? UnaryFn::kRelu : UnaryFn::kTanh, sums)};
  const Values gates = split_evenly(b, sums, 1, 4);
  const Value kept = mul(b, sigmoid(gates[1]), state[1]), admitted = sigmoid(gates[0]);
  const Value memory = add(b, kept, mul(b, admitted, tanh(gates[2]))), shown = sigmoid(gates[3]);
  return {mul(b, shown, tanh(memory)), memory};
}

/// Updates `state` and returns the step's output. Past its length a sequence keeps its state and gives zeros.
Value take_step(Builder& b, Cell cell, Value time, const Values& fixed, Values& state) {
  const Value from_input = gather(b, fixed[kGates], time, 0);
  const Values next = advance_cell(b, cell, from_input, project(b, state[0], fixed[kWeights], fixed[kBias]), state);
  if (fixed.size() <= kCounts) return (state = next)[0];
  const Value counts = gather(b, fixed[kCounts], time, 0);
  for (std::size_t i = 0; i < state.size(); ++i) state[i] = where(b, counts, next[i], state[i]);
  return keep_where(b, counts, next[0], 0);
}

Value loop_over_steps(Builder& b, Cell cell, const Values& fixed, Values& state) {
  state = build_counted_loop(b, fixed[kGates].dim(0), state, fixed, [&](Builder& body, const Iteration& step) {
    Values next = step.carried;
    const Value output = take_step(body, cell, step.index, step.shared, next);
    next.push_back(output);
    return next;
  });
  const Value outputs = state.back();
  state.pop_back();
  return outputs;
}

Value run_direction(Builder& b, Cell cell, Value x, const CellWeights& weights, Value counts, bool backward,
                    Values& state) {
  const Ints reversed = backward ? Ints{0} : Ints{};
  Values fixed = {flip(b, project(b, x, weights.input, weights.input_bias), reversed), weights.hidden,
                  weights.hidden_bias};
  if (counts) fixed.push_back(flip(b, counts, reversed));
  const Dim& steps = x.dim(0);
  if (!steps.is_constant() || steps == 0 || steps.value() > kLongestUnrolled) {
    return flip(b, loop_over_steps(b, cell, fixed, state), reversed);
  }
  Values outputs;
  for (std::int64_t time = 0; time < steps.value(); ++time)
    outputs.push_back(take_step(b, cell, dim_scalar(b, time), fixed, state));
  return flip(b, stack(b, outputs, 0), reversed);
}

}  // namespace

int gate_count(Cell cell) { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }

Values recurrent_layers(Builder& b, Cell cell, Value x, std::span<const CellWeights> weights, int directions,
                        const Values& states, Value lengths) {
  expect_rank(x, 3, 3);
  if (states.size() != (cell == Cell::kLstm ? 2 : 1)) refuse("it has {} initial states", states.size());
  Value counts;
  if (lengths) {
    const Value limits = unsqueeze(b, cast(b, lengths, DType::kInt64), {1});
    counts = less_than(b, counting(b, x.dim(0), 0, 3), limits);
  }
  std::vector<Values> final_states(states.size());
  Values outputs;
  for (std::int64_t row = 0; row < std::ssize(weights); ++row) {
    Values state;
    for (const Value all : states)
      state.push_back(b.add(op::Expand{{x.dim(1), weights[row].hidden.dim(1)}}, {slice_at(b, all, 0, row)}));
    outputs.push_back(run_direction(b, cell, x, weights[row], counts, row % directions == 1, state));
    for (std::size_t i = 0; i < state.size(); ++i) final_states[i].push_back(state[i]);
    if (std::ssize(outputs) == directions) x = concat(b, std::exchange(outputs, {}), 2);
  }
  Values results = {x};
  for (const Values& rows : final_states) results.push_back(stack(b, rows, 0));
  return results;
}

}  // namespace kiln::dataflow
