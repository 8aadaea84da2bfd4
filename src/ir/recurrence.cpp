// A Recurrent op, spelled out as a Loop over time for each direction.
#include "ir/recurrence.hpp"

#include "ir/compose.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

Value entry_of(Builder& b, Value x, int axis, const Dim& index) {
  return squeeze(b, narrow(b, x, axis, index, 1), {axis});
}

/// The next state, from the gates' shares of the input and of the hidden state.
std::vector<Value> next_state(Builder& b, RecurrentCell cell, Value from_input, Value from_hidden,
                              const std::vector<Value>& state) {
  const Dim& hidden = state[0].dim(1);
  const auto gate = [&](Value all, int index) { return narrow(b, all, 1, hidden * index, hidden); };
  const auto sigmoid = [&](Value x) { return unary(b, UnaryFn::kSigmoid, x); };
  const auto tanh = [&](Value x) { return unary(b, UnaryFn::kTanh, x); };
  if (cell == RecurrentCell::kGru) {
    const auto opening = [&](int index) { return sigmoid(add(b, gate(from_input, index), gate(from_hidden, index))); };
    const Value update = opening(0);
    const Value candidate = tanh(add(b, gate(from_input, 2), mul(b, opening(1), gate(from_hidden, 2))));
    return {add(b, mul(b, sub(b, 1.0, update), candidate), mul(b, update, state[0]))};
  }
  const Value sums = add(b, from_hidden, from_input);
  if (cell == RecurrentCell::kTanh) return {tanh(sums)};
  if (cell == RecurrentCell::kRelu) return {unary(b, UnaryFn::kRelu, sums)};
  const Value kept = mul(b, sigmoid(gate(sums, 2)), state[1]);
  const Value admitted = sigmoid(gate(sums, 0));
  const Value memory = add(b, kept, mul(b, admitted, tanh(gate(sums, 3))));
  const Value shown = sigmoid(gate(sums, 1));
  return {mul(b, shown, tanh(memory)), memory};
}

/// h times the transposed weights, with the sums left unrounded.
Value hidden_product(Builder& b, Value h, Value weights) {
  op::MatMul product{true};
  if (weights.dtype() != compute_type(weights.dtype())) product.epilogue.input(0, DType::kFloat32);
  return cast(b, b.add(product, {cast(b, h, weights.dtype()), weights}), h.dtype());
}

/// [T + states, B, H]
Value loop_in_direction(Builder& b, const op::Recurrent& recurrent, const std::vector<Value>& in, int direction) {
  const DType wide = compute_type(in[3].dtype());
  const Dim& steps = in[0].dim(0);
  const bool backwards = recurrent.reverse != (direction == 1);
  Builder body = b.nested();
  body.set_sources(b.sources());
  std::vector<Value> operands;
  const auto pass = [&](Value value) {
    operands.push_back(value);
    return body.input(format("operand{}", operands.size()), value.type());
  };
  // A constant is made again inside, so that the body's kernels can pack it.
  const auto share = [&](Value value) { return value.constant() ? body.add(value.node().op) : pass(value); };

  const Value iteration = pass(dim_scalar(b, steps));
  body.output("condition", pass(scalar(b, DType::kBool, 1)));
  std::vector<Value> state;
  for (int i = 0; i < state_count(recurrent.cell); ++i) {
    state.push_back(pass(cast(b, entry_of(b, entry_of(b, in[3], 2, direction), 0, i), wide)));
  }
  const Value time = backwards ? sub(body, dim_scalar(body, steps - 1), iteration) : iteration;
  const Value from_input = cast(body, gather(body, pass(entry_of(b, in[0], 2, direction)), time, 0), wide);
  const Value products = hidden_product(body, state[0], entry_of(body, share(in[1]), 0, direction));
  const Value from_hidden = add(body, products, cast(body, entry_of(body, share(in[2]), 0, direction), wide));
  std::vector<Value> results = next_state(body, recurrent.cell, from_input, from_hidden, state);
  results.push_back(results[0]);
  if (in.size() > 4) {
    const Value running = less_than(body, time, unsqueeze(body, share(in[4]), {1}));
    for (std::size_t i = 0; i < results.size(); ++i) {
      results[i] = where(body, running, results[i], i < state.size() ? state[i] : scalar(body, wide, 0));
    }
  }

  op::Loop loop{nullptr, static_cast<int>(state.size()), {state.size(), state[0].type()}};
  loop.results.push_back({wide, {steps, state[0].dim(0), state[0].dim(1)}});
  for (std::size_t i = 0; i < results.size(); ++i) body.output(format("result{}", i), results[i]);
  loop.body = std::make_shared<const Graph>(std::move(body).finish_pruned());
  const std::vector<Value> last = b.add_multi(loop, operands);
  std::vector<Value> parts = {backwards ? slice(b, last.back(), 0, {}, {}, -1) : last.back()};
  for (std::size_t i = 0; i < state.size(); ++i) parts.push_back(unsqueeze(b, last[i], {0}));
  return concat(b, parts, 0);
}

}  // namespace

int gate_count(RecurrentCell cell) { return cell == RecurrentCell::kLstm ? 4 : cell == RecurrentCell::kGru ? 3 : 1; }

int state_count(RecurrentCell cell) { return cell == RecurrentCell::kLstm ? 2 : 1; }

Value spell_recurrence(Builder& b, const op::Recurrent& recurrent, const std::vector<Value>& operands) {
  std::vector<Value> directions;
  for (int direction = 0; direction < operands[1].dim(0).value(); ++direction) {
    directions.push_back(loop_in_direction(b, recurrent, operands, direction));
  }
  return cast(b, stack(b, directions, 2), operands[3].dtype());
}

}  // namespace kiln
