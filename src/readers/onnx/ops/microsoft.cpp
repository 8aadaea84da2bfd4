// The fused ops that ONNX Runtime's optimisers leave in a file.
#include <cmath>

#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

/// A padding mask as a bias on [B, H, Sq, Sk] scores. It is a length for each entry of the batch, or those followed by
/// starts, or a flag for each key or each pair.
Value padding_bias(Builder& b, const Call& c, Value mask, Value q, const Dim& keys) {
  expect_rank(mask, 1, 3, "the mask");
  const Dim& batch = q.dim(0);
  Value hidden;
  if (mask.rank() > 1) {
    hidden = unsqueeze(b, less_than(b, mask, 1.0), mask.rank() == 2 ? Ints{1, 2} : Ints{1});
  } else {
    const Value key = cast(b, counting(b, keys, 3, 4), mask.dtype());
    const auto bounds = [&](int which) { return along_axis(b, narrow(b, mask, 0, batch * which, batch), 0, 4); };
    hidden = binary(b, BinaryFn::kLessEqual, bounds(0), key);
    if (mask.dim(0) == batch * 2) {
      hidden = binary(b, BinaryFn::kOr, hidden, less_than(b, key, bounds(1)));
    } else {
      b.require(mask.dim(0), Relation::kEqual, batch, "the mask must have one length for each entry of the batch");
    }
  }
  return keep_where(b, hidden, scalar(b, DType::kFloat32, c.real("mask_filter_value", -10000)), 0);
}

/// ONNX Runtime's causal mask, as a bias. Query i sees the past and the new keys up to i, but the last query sees all.
Value unidirectional_bias(Builder& b, const Dim& queries, const Dim& keys, const Dim& past) {
  const Value query = counting(b, queries, 2, 4);
  const Value is_earlier = less_than(b, counting(b, keys, 3, 4), add(b, query, dim_scalar(b, past + 1)));
  const Value visible = binary(b, BinaryFn::kOr, is_earlier, equal_to(b, query, dim_scalar(b, queries - 1)));
  return keep_where(b, visible, scalar(b, DType::kFloat32, 0), -kInfinity);
}

/// `past` counts the keys that come from earlier runs.
Value attend(Builder& b, const Call& c, Value q, Value k, Value v, const Dim& past, Value mask, Value bias) {
  if (c.flag("do_rotary") || c.flag("past_present_share_buffer")) {
    refuse_form("do_rotary and past_present_share_buffer are not supported");
  }
  if (mask) bias = add_optional(b, padding_bias(b, c, mask, q, k.dim(1)), bias ? widen(b, bias) : bias);
  const bool causal = c.flag("unidirectional"), is_square = past + q.dim(1) == k.dim(1);
  if (causal && !is_square) {
    bias = add_optional(b, unidirectional_bias(b, q.dim(1), k.dim(1), past), bias ? widen(b, bias) : bias);
  }
  const double stated = c.real("scale", 0);
  const double scale = stated != 0 ? stated : 1 / std::sqrt(static_cast<double>(q.dim(3).value()));
  std::vector<Value> operands{q, k, v};
  if (bias) operands.push_back(bias);
  return merge_heads(b, b.add(op::Attention{scale, causal && is_square}, operands));
}

/// [B, S, H, D] after a past of [B, H, P, D].
Value after_past(Builder& b, Value past, Value now) {
  return past ? swap_heads(b, concat(b, {past, swap_heads(b, now)}, 2)) : now;
}

Items packed_attention_op(Builder& b, const Call& c) {
  c.refuse_input(6, "past_sequence_length");
  const Value all = add_optional(b, matmul(b, c[0], c[1]), c.optional(2));
  return packed_attention(b, c, all, c.optional(3), c.optional(4), c.optional(5));
}

Items multi_head_attention_op(Builder& b, const Call& c) {
  c.refuse_input(8, "past_sequence_length");
  c.refuse_input(9, "cache_indirection");
  std::vector<Value> qkv;
  Dim offset = 0;
  for (std::size_t i = 0; i < 3; ++i) {
    if (i > 0 && c[i].rank() == 4) {  // Keys and values that a decoder has projected before
      qkv.push_back(swap_heads(b, c[i]));
      continue;
    }
    const Value bias = c.optional(3) ? narrow(b, c[3], 0, offset, c[i].dim(-1)) : Value();
    offset = offset + c[i].dim(-1);
    const Value heads = split_heads(b, add_optional(b, c[i], bias), c.positive("num_heads"));
    qkv.push_back(i > 0 ? after_past(b, c.optional(5 + i), heads) : heads);
  }
  const Dim past = c.optional(6) && c[1].rank() != 4 ? c[6].dim(2) : 0;
  return {attend(b, c, qkv[0], qkv[1], qkv[2], past, c.optional(4), c.optional(5)), swap_heads(b, qkv[1]),
          swap_heads(b, qkv[2])};
}

Value last_axis_norm(Builder& b, const Call& c, Value x, Value gamma, Value beta, bool rms) {
  std::vector<Value> operands{x, gamma};
  if (beta) operands.push_back(beta);
  return b.add(op::Norm{{x.rank() - 1}, c.real("epsilon", 1e-12), rms}, operands);
}

Items embed_layer_norm_op(Builder& b, const Call& c) {
  const Value ids = c[0];
  expect_rank(ids, 2, "input_ids");
  Value sum =
      add(b, gather(b, c[2], ids, 0), c.optional(8) ? gather(b, c[3], c[8], 0) : narrow(b, c[3], 0, 0, ids.dim(1)));
  if (c.optional(1)) sum = add(b, sum, gather(b, c[4], c[1], 0));
  const Value lengths = c.optional(7)
                            ? reduce(b, ReduceFn::kSum, cast(b, equal_to(b, c[7], 1.0), DType::kInt32), {1}, false)
                            : full(b, DType::kInt32, {ids.dim(0)}, 0);
  return {last_axis_norm(b, c, sum, c[5], c[6], false), lengths, sum};
}

template <bool rms>
Items skip_layer_norm_op(Builder& b, const Call& c) {
  const Value sum = add(b, add_optional(b, c[0], c.optional(rms ? 3 : 4)), c[1]);
  return {last_axis_norm(b, c, sum, c[2], rms ? Value() : c.optional(3), rms), {}, {}, sum};
}

template <UnaryFn fn>
Value bias_gelu_op(Builder& b, const Call& c) {
  return unary(b, fn, add_optional(b, c[0], c.optional(1)));
}

Value fused_matmul_op(Builder& b, const Call& c) {
  const auto operand = [&](Value x, const char* batch, const char* matrix) {
    if (c.flag(batch)) x = move_axis(b, x, 0, -2);
    return c.flag(matrix) && x.rank() > 1 ? move_axis(b, x, -1, -2) : x;
  };
  const Value x = operand(c[0], "transBatchA", "transA");
  return affine(b, matmul(b, x, operand(c[1], "transBatchB", "transB")), c.real("alpha", 1));
}

Value fused_conv_op(Builder& b, const Call& c) {
  const Value y = add_optional(b, convolution(b, c, c[0], c[1], c.optional(2)), c.optional(3));
  return c.has("activation") ? activation(b, c.text("activation"), y, c.reals("activation_params")) : y;
}

Value fused_gemm_op(Builder& b, const Call& c) {
  std::vector<double> parameters;
  for (const char* name : {"activation_alpha", "activation_beta", "activation_gamma"}) {
    if (c.has(name)) parameters.push_back(c.real(name));
  }
  return activation(b, c.text("activation"), gemm(b, c, c[0], c[1], c.optional(2)), parameters);
}

}  // namespace

Items packed_attention(Builder& b, const Call& c, Value all, Value mask, Value past, Value bias) {
  Shape widths = to_shape(c.integers("qkv_hidden_sizes", Ints()));
  if (widths.empty()) widths.assign(3, equal_share(b, all.dim(-1), 3, "the weights' width"));
  expect_count(widths.size(), 3, "qkv_hidden_sizes");
  std::vector<Value> qkv = split(b, all, -1, widths);
  for (Value& part : qkv) part = split_heads(b, part, c.positive("num_heads"));
  for (int i = 0; i < 2 && past; ++i) qkv[i + 1] = after_past(b, slice_at(b, past, 0, i), qkv[i + 1]);
  return {attend(b, c, qkv[0], qkv[1], qkv[2], past ? past.dim(3) : 0, mask, bias),
          c.wants(1) ? stack(b, {swap_heads(b, qkv[1]), swap_heads(b, qkv[2])}, 0) : Value()};
}

Rules microsoft_rules() {
  return {
      {"com.microsoft.Attention", packed_attention_op,
       "num_heads unidirectional qkv_hidden_sizes mask_filter_value scale do_rotary past_present_share_buffer"},
      {"com.microsoft.MultiHeadAttention", multi_head_attention_op, "num_heads unidirectional mask_filter_value scale"},
      {"com.microsoft.EmbedLayerNormalization", embed_layer_norm_op, "epsilon mask_index_type"},
      {"com.microsoft.SkipLayerNormalization", skip_layer_norm_op<false>, "epsilon"},
      {"com.microsoft.SkipSimplifiedLayerNormalization", skip_layer_norm_op<true>, "epsilon"},
      {"com.microsoft.Gelu", bias_gelu_op<UnaryFn::kGelu>},
      {"com.microsoft.BiasGelu", bias_gelu_op<UnaryFn::kGelu>},
      {"com.microsoft.FastGelu", bias_gelu_op<UnaryFn::kGeluTanh>},
      {"com.microsoft.FusedMatMul", fused_matmul_op, "alpha transA transB transBatchA transBatchB"},
      {"com.microsoft.FusedConv", fused_conv_op,
       "activation activation_params auto_pad dilations group kernel_shape pads strides"},
      {"com.microsoft.FusedGemm", fused_gemm_op,
       "activation activation_alpha activation_beta activation_gamma alpha beta transA transB"},
  };
}

}  // namespace kiln::onnx
