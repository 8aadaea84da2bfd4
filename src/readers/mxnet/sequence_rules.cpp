// Recurrent layers, masks by length, and the pieces of GluonNLP's attention.
#include <cmath>

#include "readers/mxnet/rules.hpp"

namespace kiln::mxnet {
namespace {

/// One vector holds every layer's matrices, and then every layer's biases.
Values rnn_rule(Builder& b, const Call& c) {
  const std::string mode = c.text("mode");
  if (!is_one_of(mode, "lstm|gru|rnn_tanh|rnn_relu")) unsupported(format("mode '{}'", mode));
  for (const char* option : {"projection_size", "lstm_state_clip_min", "lstm_state_clip_max"}) {
    if (c.has(option)) unsupported(option);
  }
  const Cell cell = mode == "lstm"       ? Cell::kLstm
                    : mode == "gru"      ? Cell::kGru
                    : mode == "rnn_tanh" ? Cell::kTanh
                                         : Cell::kRelu;
  const int directions = c.flag("bidirectional") ? 2 : 1;
  const Dim hidden = c.integer("state_size"), rows = hidden * gate_count(cell), layers = c.integer("num_layers");
  if (hidden.value() < 1 || layers.value() < 1) refuse("it needs a positive state_size and num_layers");
  const Dim total = c[1].dim(0);
  // What is left of the vector tells the first layer's width, which the input's shape may leave open.
  const Dim width = floor_div(total, rows * directions) - (hidden + 2) * layers - hidden * directions * (layers - 1);
  b.require(width, Relation::kEqual, c[0].dim(-1), "the parameters must fit the input's width");

  Dim used = 0;
  const auto next = [&](const Shape& shape) {
    used = used + product(shape);
    return reshape(b, narrow(b, c[1], 0, used - product(shape), product(shape)), shape);
  };
  std::vector<CellWeights> weights;
  while (std::ssize(weights) < (layers * directions).value()) {
    weights.push_back(
        {next({rows, std::ssize(weights) < directions ? width : hidden * directions}), next({rows, hidden})});
  }
  for (CellWeights& layer : weights) layer.input_bias = next({rows}), layer.hidden_bias = next({rows});
  const Values states = cell == Cell::kLstm ? Values{c[2], c[3]} : Values{c[2]};
  return recurrent_layers(b, cell, c[0], weights, directions, states,
                          c.flag("use_sequence_length") ? c[2 + states.size()] : Value());
}

/// Each sequence's length, shaped to broadcast against the data, whose time is on `axis` and batch on the other of
/// 0, 1.
Value sequence_lengths(Builder& b, const Call& c, std::int64_t axis) {
  return along_axis(b, cast(b, c[1], DType::kInt64), axis == 0 ? 1 : 0, c[0].rank());
}

Value sequence_mask_rule(Builder& b, const Call& c) {
  if (!c.flag("use_sequence_length")) return c[0];
  const std::int64_t axis = c.integer("axis", 0);
  const Value time = counting(b, c[0].dim(axis), axis, c[0].rank());
  return keep_where(b, less_than(b, time, sequence_lengths(b, c, axis)), c[0], c.real("value", 0));
}

Value sequence_last_rule(Builder& b, const Call& c) {
  const int axis = normalize_axis(c.integer("axis", 0), c[0].rank());
  if (!c.flag("use_sequence_length")) return slice_at(b, c[0], axis, c[0].dim(axis) - 1);
  Shape shape = c[0].shape();
  shape[axis] = 1;
  const Value last = b.add(op::Expand{shape}, {sub(b, sequence_lengths(b, c, axis), 1.0)});
  return squeeze(b, b.add(op::GatherElements{axis}, {c[0], last}), {axis});
}

Value sequence_reverse_rule(Builder& b, const Call& c) {
  if (!c.flag("use_sequence_length")) return flip(b, c[0], {0});
  const Value time = counting(b, c[0].dim(0), 0, c[0].rank()), lengths = sequence_lengths(b, c, 0);
  const Value mirrored = sub(b, sub(b, lengths, 1.0), time),
              source = where(b, less_than(b, time, lengths), mirrored, time);
  return b.add(op::GatherElements{0}, {c[0], b.add(op::Expand{c[0].shape()}, {source})});
}

/// Queries (0), keys (1) or values (2) of [S, B, heads * 3 * depth], as [B, heads, S, depth].
Value interleaved_part(Builder& b, const Call& c, int part) {
  expect_rank(c[0], 3, 3);
  const Dim heads = c.integer("heads");
  const Value parts = replace_axes(b, c[0], 2, 3, {heads, 3, floor_div(c[0].dim(2), heads * 3)});
  return transpose(b, slice_at(b, parts, 3, part), {1, 2, 0, 3});
}

Value over_root_of_depth(Builder& b, Value x, const Dim& depth) {
  if (depth.is_constant()) return mul(b, x, 1 / std::sqrt(depth.value()));
  return divide(b, x, unary(b, UnaryFn::kSqrt, dim_scalar(b, depth, x.dtype())));
}

Value attention_scores_rule(Builder& b, const Call& c) {
  const Value queries = interleaved_part(b, c, 0), keys = interleaved_part(b, c, 1);
  const Value scores = over_root_of_depth(b, b.add(op::MatMul{true}, {queries, keys}), keys.dim(3));
  return replace_axes(b, scores, 0, 2, {scores.dim(0) * scores.dim(1)});
}

Value attention_values_rule(Builder& b, const Call& c) {
  const Value values = interleaved_part(b, c, 2);
  const Value mixed = matmul(b, replace_axes(b, c[1], 0, 1, sizes_between(values, 0, 2)), values);
  return replace_axes(b, transpose(b, mixed, {2, 0, 1, 3}), 2, 4, {values.dim(1) * values.dim(3)});
}

}  // namespace

std::vector<Rule> sequence_rules() {
  return {
      {"RNN", rnn_rule},
      {"SequenceMask", sequence_mask_rule},
      {"SequenceLast", sequence_last_rule},
      {"SequenceReverse", sequence_reverse_rule},
      {"_contrib_div_sqrt_dim", [](Builder& b, const Call& c) { return over_root_of_depth(b, c[0], c[0].dim(-1)); }},
      {"_contrib_interleaved_matmul_selfatt_qk", attention_scores_rule},
      {"_contrib_interleaved_matmul_selfatt_valatt", attention_values_rule},
  };
}

}  // namespace kiln::mxnet
