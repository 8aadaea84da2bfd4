// Norms, softmax, dropout, embeddings and recurrent layers.
#include "readers/paddle/rules.hpp"

namespace kiln::paddle {
namespace {

Value batch_norm_rule(Builder& b, const Call& c) {
  const bool uses_stored = c.flag("use_global_stats") || (c.flag("is_test", true) && !c.flag("trainable_statistics"));
  if (!uses_stored)
    refuse("it normalises by each batch's own statistics, as in training. Call eval() on the model before saving it");
  return batch_norm(b, c[0], is_channels_last(c) ? -1 : 1, c.optional(3), c.optional(4), c[1], c[2],
                    c.real("epsilon", 1e-5));
}

Value layer_norm_rule(Builder& b, const Call& c) {
  const bool rms = c.type() == "rms_norm";
  const int rank = c[0].rank(),
            first = normalize_axis(
                c.integer("begin_norm_axis",
                          rms ? -std::max<std::int64_t>(std::ssize(c.integers("normalized_shape")), 1) : 1),
                rank);
  if (c.optional(3) || (rms && c.optional(2))) unsupported("a norm with a fused residual");
  const auto spread = [&](Value flat) { return reshape(b, flat, sizes_between(c[0], first, rank)); };
  Values operands = {c[0]};
  if (c.optional(1) || c.optional(2)) operands.push_back(c.optional(1) ? spread(c[1]) : scalar(b, c[0].dtype(), 1));
  if (c.optional(2)) operands.push_back(spread(c[2]));
  return b.add(op::Norm{axis_range(first, rank), c.real("epsilon", 1e-5), rms}, operands);
}

/// Applies a channels-first `layer` in the op's own layout.
template <class Layer>
Value in_own_layout(Builder& b, const Call& c, const Layer& layer) {
  return is_channels_last(c) ? to_channels_last(b, layer(to_channels_first(b, c[0]))) : layer(c[0]);
}

Value group_norm_rule(Builder& b, const Call& c) {
  return in_own_layout(b, c, [&](Value x) {
    return group_norm(b, x, c.has("groups") ? c.integer("groups") : x.dim(1), c.optional(1), c.optional(2),
                      c.real("epsilon", 1e-5));
  });
}

Value lrn_rule(Builder& b, const Call& c) {
  const std::int64_t size = c.per_axis("n", 1, 5)[0], before = (size - 1) / 2;
  return local_response_norm(b, c[0], is_channels_last(c) ? -1 : 1, before, size - 1 - before, c.real("k", 2),
                             c.real("alpha", 1e-4), c.real("beta", 0.75));
}

Value affine_channel_rule(Builder& b, const Call& c) {
  const bool last = is_channels_last(c);
  return add_bias(b, mul(b, c[0], along_axis(b, c[1], last ? -1 : 1, c[0].rank())), c[2], last);
}

Value dropout_rule(Builder& b, const Call& c) {
  const std::vector<double> rate = c.fixed_reals(2, "p|dropout_prob");
  if (rate.empty() || rate[0] == 0) return c[0];
  if (!c.flag("is_test", true)) refuse("it drops at random, as in training. Call eval() on the model before saving it");
  return c.text("mode|dropout_implementation") == "upscale_in_train" ? c[0] : mul(b, c[0], 1 - rate[0]);
}

Value embedding_rule(Builder& b, const Call& c) {
  // The oldest form has its ids in a column.
  const Value ids = as_indices(b, c.type() == "lookup_table" ? squeeze(b, c[0], {-1}) : c[0]),
              rows = gather_forward(b, c[1], ids, 0);
  if (c.integer("padding_idx", -1) < 0) return rows;
  return keep_where(b, unsqueeze(b, logical_not(b, equal_to(b, ids, c.real("padding_idx"))), {-1}), rows, 0);
}

Value channel_shuffle(Builder& b, Value x, const Dim& groups) {
  return reshape(b, move_axis(b, replace_axes(b, x, 1, 2, {groups, floor_div(x.dim(1), groups)}), 1, 2), x.shape());
}

/// The weights are every layer's two matrices, and then every layer's two biases.
Values rnn_rule(Builder& b, const Call& c) {
  const std::string mode = c.text("mode");
  const Cell cell = mode == "LSTM"       ? Cell::kLstm
                    : mode == "GRU"      ? Cell::kGru
                    : mode == "RNN_RELU" ? Cell::kRelu
                                         : Cell::kTanh;
  if (cell == Cell::kTanh && mode != "RNN_TANH") unsupported(format("mode '{}'", mode));
  const int directions = c.flag("is_bidirec") ? 2 : 1;
  const Values all = c.list(2);
  if (all.empty() || all.size() % (4 * directions) != 0)
    refuse("it has {} weights, not four for each layer and direction", all.size());
  std::vector<CellWeights> weights;
  for (std::size_t i = 0, biases = all.size() / 2; i < biases; i += 2)
    weights.push_back({all[i], all[i + 1], all[biases + i], all[biases + i + 1]});
  Values results = recurrent_layers(b, cell, c[0], weights, directions, c.list(1), c.optional(3));
  results.insert(results.begin() + 1, Value());  // The state of its dropout.
  return results;
}

}  // namespace

std::vector<Rule> layer_rules() {
  using B = Builder&;
  using C = const Call&;
  return {
      {"batch_norm|sync_batch_norm", batch_norm_rule, "X Mean Variance Scale Bias MomentumTensor > Y"},
      {"layer_norm|rms_norm", layer_norm_rule, "X Scale Bias > Y"},
      {"group_norm|instance_norm", group_norm_rule, "X Scale Bias > Y"},
      {"lrn", lrn_rule},
      {"affine_channel", affine_channel_rule, "X Scale Bias"},
      {"softmax|log_softmax",
       [](B b, C c) { return softmax(b, c[0], c.integer("axis", -1), c.type() == "log_softmax"); }},
      {"dropout", dropout_rule, "X Seed dropout_prob"},
      {"embedding|lookup_table|lookup_table_v2", embedding_rule, "Ids W"},
      {"pixel_shuffle",
       [](B b, C c) {
         return in_own_layout(b, c, [&](Value x) { return depth_to_space(b, x, c.integer("upscale_factor"), false); });
       }},
      {"pixel_unshuffle",
       [](B b, C c) {
         return in_own_layout(b, c,
                              [&](Value x) { return space_to_depth(b, x, c.integer("downscale_factor"), false); });
       }},
      {"channel_shuffle|shuffle_channel",
       [](B b, C c) {
         return in_own_layout(b, c, [&](Value x) { return channel_shuffle(b, x, c.integer("groups|group")); });
       }},
      {"rnn", rnn_rule, "Input PreState WeightList SequenceLength > Out DropoutState State"},
  };
}

}  // namespace kiln::paddle
