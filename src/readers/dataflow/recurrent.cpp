// Recurrent layers, with cuDNN's gate order and formulas, which both frameworks follow.
#include <utility>

#include "readers/dataflow/layers.hpp"
#include "readers/formulas.hpp"

namespace kiln::dataflow {
namespace {

/// Up to this fixed length the steps are written out, so that they fuse and replay as one graph.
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

/// As the core's op, whose gates are in another order.
Value recur(Builder& b, Cell cell, Value x, const CellWeights& weights, Value lengths, bool backward, Values& state) {
  const Ints order = cell == Cell::kLstm ? Ints{0, 3, 1, 2} : cell == Cell::kGru ? Ints{1, 0, 2} : Ints{0};
  const auto reordered = [&](Value all) {
    const Values gates = split_evenly(b, all, 0, std::ssize(order));
    Values parts;
    for (const std::int64_t gate : order) parts.push_back(gates[gate]);
    return concat(b, parts, 0);
  };
  Values operands = {unsqueeze(b, project(b, x, reordered(weights.input), reordered(weights.input_bias)), {2}),
                     unsqueeze(b, reordered(weights.hidden), {0}), unsqueeze(b, reordered(weights.hidden_bias), {0}),
                     unsqueeze(b, stack(b, state, 0), {2})};
  if (lengths) operands.push_back(cast(b, lengths, DType::kInt64));
  const RecurrentCell core = cell == Cell::kLstm   ? RecurrentCell::kLstm
                             : cell == Cell::kGru  ? RecurrentCell::kGru
                             : cell == Cell::kRelu ? RecurrentCell::kRelu
                                                   : RecurrentCell::kTanh;
  const Value all = squeeze(b, b.add(op::Recurrent{core, backward}, operands), {2});
  for (int i = 0; i < std::ssize(state); ++i) state[i] = slice_at(b, all, 0, x.dim(0) + i);
  return narrow(b, all, 0, 0, x.dim(0));
}

Value run_direction(Builder& b, Cell cell, Value x, const CellWeights& weights, Value lengths, bool backward,
                    Values& state) {
  const Dim& steps = x.dim(0);
  if (!steps.is_constant() || steps == 0 || steps.value() > kLongestUnrolled) {
    return recur(b, cell, x, weights, lengths, backward, state);
  }
  const Ints reversed = backward ? Ints{0} : Ints{};
  Values fixed = {flip(b, project(b, x, weights.input, weights.input_bias), reversed), weights.hidden,
                  weights.hidden_bias};
  if (lengths) {
    const Value limits = unsqueeze(b, cast(b, lengths, DType::kInt64), {1});
    fixed.push_back(flip(b, less_than(b, counting(b, steps, 0, 3), limits), reversed));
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
  std::vector<Values> final_states(states.size());
  Values outputs;
  for (std::int64_t row = 0; row < std::ssize(weights); ++row) {
    Values state;
    for (const Value all : states)
      state.push_back(b.add(op::Expand{{x.dim(1), weights[row].hidden.dim(1)}}, {slice_at(b, all, 0, row)}));
    outputs.push_back(run_direction(b, cell, x, weights[row], lengths, row % directions == 1, state));
    for (std::size_t i = 0; i < state.size(); ++i) final_states[i].push_back(state[i]);
    if (std::ssize(outputs) == directions) x = concat(b, std::exchange(outputs, {}), 2);
  }
  Values results = {x};
  for (const Values& rows : final_states) results.push_back(stack(b, rows, 0));
  return results;
}

}  // namespace kiln::dataflow
