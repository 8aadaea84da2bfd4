// RNN, GRU and LSTM: the usual forms as the core's Recurrent, and the others as a Loop over time for each direction.
#include <algorithm>

#include "readers/onnx/ops/common.hpp"
#include "readers/subgraphs.hpp"
#include "support/format.hpp"

namespace kiln::onnx {
namespace {

/// The last four are DynamicQuantizeLSTM's, whose W and R are 8-bit and transposed.
enum RecurrentInput { kX, kW, kR, kB, kLengths, kInitialH, kInitialC, kPeepholes, kWScale, kWZero, kRScale, kRZero };

Value of_direction(Builder& b, Value both, int direction) { return both ? slice_at(b, both, 0, direction) : both; }

/// One time step in one direction.
struct Step {
  Builder& b;
  const Call& c;
  Dim hidden;
  std::size_t first_activation;
  Value input;  ///< The input's share of every gate: [batch, gates * hidden].
  Value r, recurrent_bias, peepholes;
  Values state;
  Value r_scale, r_zero;

  Value gate(Value all, int index, int count = 1) const { return narrow(b, all, -1, hidden * index, hidden * count); }

  /// The share of gates `index` to `index + count` that comes from the hidden state `h`.
  Value recurrent(Value h, int index, int count) const {
    const Value sums = r_scale ? dynamically_quantized_matmul(b, h, r, r_scale, r_zero)
                               : b.add(op::MatMul{true}, {h, narrow(b, r, 0, hidden * index, hidden * count)});
    return recurrent_bias ? add(b, sums, gate(recurrent_bias, index, count)) : sums;
  }

  Value activate(std::size_t which, std::string_view fallback, Value x, bool clipped = true) const {
    if (clipped && c.has("clip")) x = clip(b, x, -c.real("clip"), c.real("clip"));
    const Names names = c.texts("activations");
    if (names.empty()) return activation(b, fallback, x, {});
    which += first_activation;
    if (which >= names.size()) refuse("it names too few activations");
    // The lists of alphas and betas have entries only for the activations that take them.
    std::vector<double> parameters;
    for (const char* list : {"activation_alpha", "activation_beta"}) {
      const auto takes = [&](std::string_view name) { return activation_parameter_count(name) > parameters.size(); };
      const auto at = std::count_if(names.begin(), names.begin() + static_cast<std::ptrdiff_t>(which), takes);
      const std::vector<double> values = c.reals(list);
      if (!takes(names[which]) || at >= std::ssize(values)) break;
      parameters.push_back(values[at]);
    }
    return activation(b, names[which], x, parameters);
  }
};

Values rnn_step(const Step& s) { return {s.activate(0, "Tanh", add(s.b, s.input, s.recurrent(s.state[0], 0, 1)))}; }

Values gru_step(const Step& s) {
  Builder& b = s.b;
  const Value h = s.state[0];
  const Value gates = s.activate(0, "Sigmoid", add(b, s.gate(s.input, 0, 2), s.recurrent(h, 0, 2)));
  const Value update = s.gate(gates, 0), reset = s.gate(gates, 1);
  const Value memory =
      s.c.flag("linear_before_reset") ? mul(b, reset, s.recurrent(h, 2, 1)) : s.recurrent(mul(b, reset, h), 2, 1);
  const Value candidate = s.activate(1, "Tanh", add(b, s.gate(s.input, 2), memory));
  return {add(b, mul(b, sub(b, 1.0, update), candidate), mul(b, update, h))};
}

Values lstm_step(const Step& s) {
  Builder& b = s.b;
  const Value gates = add(b, s.input, s.recurrent(s.state[0], 0, 4));
  const auto opening = [&](int index, Value cell) {
    const Value peep = s.peepholes ? mul(b, s.gate(s.peepholes, index), cell) : Value();
    return s.activate(0, "Sigmoid", add_optional(b, s.gate(gates, index), peep));
  };
  const Value input = opening(0, s.state[1]);
  const Value forget = s.c.flag("input_forget") ? sub(b, 1.0, input) : opening(2, s.state[1]);
  const Value cell = add(b, mul(b, forget, s.state[1]), mul(b, input, s.activate(1, "Tanh", s.gate(gates, 3))));
  return {mul(b, opening(1, cell), s.activate(2, "Tanh", cell, false)), cell};
}

struct Cell {
  Values (*step)(const Step&);
  int gates;
  std::size_t states, activations;
  bool is_quantized = false;

  const Dim& hidden_size(const Call& c) const { return c[kR].dim(is_quantized ? 1 : 2); }
};

/// [batch, hidden]
Value first_state(Builder& b, const Call& c, const Cell& cell, Value x, std::size_t which, int direction) {
  const Value given = c.optional(kInitialH + which);
  const Shape shape{x.dim(1), cell.hidden_size(c)};
  return given ? reshape(b, slice_at(b, given, c.flag("layout") ? 1 : 0, direction), shape)
               : full(b, x.dtype(), shape, 0);
}

/// Each row's length, if there are any. The lookup makes one beyond the sequence an error.
Value checked_lengths(Builder& b, const Call& c, Value x) {
  if (!c.optional(kLengths)) return {};
  const Value lengths = cast(b, reshape(b, c[kLengths], {x.dim(1)}), DType::kInt64);
  const Dim count = x.dim(0) + 1;
  return gather(b, counting(b, count), where(b, less_than(b, lengths, 0.0), dim_scalar(b, count), lengths), 0);
}

/// Returns the last states, and then every step's output as [time, batch, hidden].
Values run_direction(Builder& b, const Call& c, const Cell& cell, Value x, int direction, bool backwards) {
  const Dim steps = x.dim(0), hidden = cell.hidden_size(c), width = hidden * cell.gates;
  const auto given = [&](RecurrentInput input) { return of_direction(b, c.optional(input), direction); };
  Value inputs = cell.is_quantized ? dynamically_quantized_matmul(b, x, given(kW),
                                                                  slice_at(b, c[kWScale], 0, direction), given(kWZero))
                                   : b.add(op::MatMul{true}, {x, given(kW)});
  if (c.optional(kB)) inputs = add(b, inputs, narrow(b, given(kB), 0, 0, width));
  Values initial;
  for (std::size_t i = 0; i < cell.states; ++i) initial.push_back(first_state(b, c, cell, x, i, direction));
  const Values shared{inputs,
                      c[kR],
                      c.optional(kB),
                      c.optional(kPeepholes),
                      checked_lengths(b, c, x),
                      cell.is_quantized ? c[kRScale] : Value(),
                      c.optional(kRZero)};
  Values results = build_counted_loop(b, steps, initial, shared, [&](Builder& inner, const Iteration& at) {
    const Value time = backwards ? sub(inner, dim_scalar(inner, steps - 1), at.index) : at.index;
    const auto own = [&](Value both) { return of_direction(inner, both, direction); };
    const Value bias = at.shared[2] ? narrow(inner, own(at.shared[2]), 0, width, width) : Value();
    Values next =
        cell.step({inner, c, hidden, cell.activations * direction, gather(inner, at.shared[0], time, 0),
                   own(at.shared[1]), bias, own(at.shared[3]), at.carried, own(at.shared[5]), own(at.shared[6])});
    next.push_back(next[0]);
    if (const Value lengths = at.shared[4]) {
      const Value running = less_than(inner, time, reshape(inner, lengths, {x.dim(1), 1}));
      for (std::size_t i = 0; i < cell.states; ++i) next[i] = where(inner, running, next[i], at.carried[i]);
      next.back() = keep_where(inner, running, next.back(), 0);
    }
    return next;
  });
  if (backwards) results.back() = slice(b, results.back(), 0, {}, {}, -1);
  return results;
}

/// The last states as [directions, batch, hidden], and then the outputs as [time, directions, batch, hidden].
Values run_as_loops(Builder& b, const Call& c, const Cell& cell, Value x, int directions, bool reverse) {
  std::vector<Values> parts(cell.states + 1);
  for (int direction = 0; direction < directions; ++direction) {
    const Values results = run_direction(b, c, cell, x, direction, reverse || direction == 1);
    for (std::size_t i = 0; i < parts.size(); ++i) parts[i].push_back(results[i]);
  }
  Values results;
  for (std::size_t i = 0; i < parts.size(); ++i) results.push_back(stack(b, parts[i], i < cell.states ? 0 : 1));
  return results;
}

/// The same as `run_as_loops`.
Values run_as_core_op(Builder& b, const Call& c, const Cell& cell, Value x, int directions, const op::Recurrent& core) {
  const Dim steps = x.dim(0), width = cell.hidden_size(c) * cell.gates;
  const auto bias = [&](int which) { return narrow(b, c[kB], 1, width * which, width); };
  Value inputs = b.add(op::MatMul{true}, {x, flatten(b, c[kW], 2)});
  if (c.optional(kB)) inputs = add(b, inputs, reshape(b, bias(0), {width * directions}));
  Values states;
  for (std::size_t i = 0; i < cell.states; ++i) {
    Values rows;
    for (int direction = 0; direction < directions; ++direction)
      rows.push_back(first_state(b, c, cell, x, i, direction));
    states.push_back(stack(b, rows, 1));
  }
  Values operands = {replace_axes(b, inputs, 2, 3, {directions, width}), c[kR],
                     c.optional(kB) ? bias(1) : full(b, x.dtype(), {directions, width}, 0), stack(b, states, 0)};
  if (c.optional(kLengths)) operands.push_back(checked_lengths(b, c, x));
  const Value all = b.add(core, operands);
  Values results;
  for (int i = 0; i < std::ssize(states); ++i) results.push_back(move_axis(b, slice_at(b, all, 0, steps + i), 1, 0));
  results.push_back(move_axis(b, narrow(b, all, 0, 0, steps), 2, 1));
  return results;
}

/// The core's cell, if it has this node's form.
std::optional<RecurrentCell> core_cell(const Call& c, const Cell& cell, int directions) {
  if (cell.is_quantized || c.has("clip") || c.flag("input_forget") || c.optional(kPeepholes)) return std::nullopt;
  const Names names = c.texts("activations");
  const auto all_are = [&](std::string_view first, std::string_view others) {
    if (names.size() < cell.activations * directions) return false;
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (lowercase(names[i]) != (i % cell.activations == 0 ? first : others)) return false;
    }
    return true;
  };
  if (cell.gates == 1 && all_are("relu", "")) return RecurrentCell::kRelu;
  if (!names.empty() && !all_are(cell.gates == 1 ? "tanh" : "sigmoid", "tanh")) return std::nullopt;
  if (cell.gates == 3) return c.flag("linear_before_reset") ? std::optional(RecurrentCell::kGru) : std::nullopt;
  return cell.gates == 1 ? RecurrentCell::kTanh : RecurrentCell::kLstm;
}

Items recurrent_op(Builder& b, const Call& c, const Cell& cell) {
  for (const RecurrentInput input : {kX, kW, kR}) expect_rank(c[input], 3, "each of X, W and R");
  const bool batch_first = c.flag("layout");
  const Value x = batch_first ? move_axis(b, c[kX], 0, 1) : c[kX];
  const int kind = c.choice("direction", {"forward", "reverse", "bidirectional"}), directions = kind == 2 ? 2 : 1;
  b.require(c[kR].dim(0), Relation::kEqual, directions, "R must have weights for each direction");
  b.require(c[kR].dim(cell.is_quantized ? 2 : 1), Relation::kEqual, cell.hidden_size(c) * cell.gates,
            "R must have weights for each gate");
  const std::optional<RecurrentCell> core = c[kR].dim(0).is_constant() ? core_cell(c, cell, directions) : std::nullopt;
  const Values results = core ? run_as_core_op(b, c, cell, x, directions, {*core, kind == 1})
                              : run_as_loops(b, c, cell, x, directions, kind == 1);
  Items outputs{batch_first ? move_axis(b, results.back(), 2, 0) : results.back()};
  for (Value state : std::span(results).first(cell.states)) {
    // ONNX does not say what the last state of an empty row is. ONNX Runtime's is zero, and not the initial one.
    if (c.optional(kLengths))
      state = keep_where(b, less_than(b, 0.0, reshape(b, c[kLengths], {x.dim(1), 1})), state, 0);
    outputs.emplace_back(batch_first ? move_axis(b, state, 0, 1) : state);
  }
  return outputs;
}

}  // namespace

Rules recurrent_rules() {
  const char* attributes =
      "activation_alpha activation_beta activations clip direction hidden_size layout input_forget linear_before_reset";
  return {
      {"RNN", [](Builder& b, const Call& c) { return recurrent_op(b, c, {rnn_step, 1, 1, 1}); }, attributes},
      {"GRU", [](Builder& b, const Call& c) { return recurrent_op(b, c, {gru_step, 3, 1, 2}); }, attributes},
      {"LSTM", [](Builder& b, const Call& c) { return recurrent_op(b, c, {lstm_step, 4, 2, 3}); }, attributes},
      {"com.microsoft.DynamicQuantizeLSTM",
       [](Builder& b, const Call& c) { return recurrent_op(b, c, {lstm_step, 4, 2, 3, true}); }, attributes},
  };
}

}  // namespace kiln::onnx
