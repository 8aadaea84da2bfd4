// The standard's transformer ops.
#include <algorithm>
#include <cmath>

#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

Value hiding(Builder& b, Value visible, DType dtype) { return keep_where(b, visible, scalar(b, dtype, 0), -kInfinity); }

Value at_most(Builder& b, Value x, Value y) { return binary(b, BinaryFn::kLessEqual, x, y); }

/// What the mask, the windows and the key lengths add to the scores; none if nothing. `offset` counts the keys that
/// come before the first query.
Value attention_bias(Builder& b, const Call& c, const Dim& queries, const Dim& keys, Value offset, bool causal) {
  const DType dtype = c[0].dtype();
  Value bias = c.optional(3);
  if (bias) {
    expect_rank(bias, 1, 4, "the mask");
    bias = bias.dtype() == DType::kBool ? hiding(b, bias, dtype) : cast(b, bias, dtype);
    Shape none(bias.shape().size(), 0), missing = none;
    missing.back() = keys - bias.dim(-1);
    // Opset 23 broadcasts a short mask, and later ones pad it.
    if (missing.back() != 0 && (c.opset() >= 24 || (missing.back().is_constant() && bias.dim(-1) != 1))) {
      bias = pad_constant(b, bias, none, missing, scalar(b, dtype, -kInfinity));
    }
  }
  const Value key = counting(b, keys, 3, 4), query = add(b, counting(b, queries, 2, 4), offset);
  const auto show = [&](Value visible) { bias = add_optional(b, hiding(b, visible, dtype), bias); };
  const std::int64_t left = c.integer("left_window_size", -1), right = c.integer("right_window_size", -1);
  if (causal) show(at_most(b, key, query));
  if (left >= 0) show(at_most(b, sub(b, query, key), dim_scalar(b, left)));
  if (right >= 0) show(at_most(b, sub(b, key, query), dim_scalar(b, right)));
  if (c.optional(6)) show(less_than(b, key, along_axis(b, c[6], 0, 4)));
  return bias;
}

/// [B, S, Hk, D] to [B, H, S, D]
Value for_each_head(Builder& b, Value x, const Dim& heads) {
  const Dim copies = equal_share(b, heads, x.dim(2), "the number of query heads");
  const Value repeated = expand(b, unsqueeze(b, swap_heads(b, widen(b, x)), {2}), {copies, 1, 1});
  return reshape(b, repeated, {x.dim(0), heads, x.dim(1), x.dim(3)});
}

/// For a caller who wants to see the scores: (result, scores).
std::pair<Value, Value> attention_in_steps(Builder& b, const Call& c, Value q, Value k, Value v, Value bias,
                                           double scale) {
  const Dim& heads = q.dim(2);
  const Value raw = mul(b, b.add(op::MatMul{true}, {for_each_head(b, q, heads), for_each_head(b, k, heads)}), scale);
  const double cap = c.real("softcap", 0);
  const Value capped = cap > 0 ? mul(b, unary(b, UnaryFn::kTanh, divide(b, raw, cap)), cap) : raw;
  const Value biased = bias ? add(b, capped, widen(b, bias)) : capped;
  const Value hidden = equal_to(b, reduce(b, ReduceFn::kMax, biased, {3}, true), -kInfinity);
  const Value weights = where(b, hidden, scalar(b, raw.dtype(), 0), softmax(b, biased, 3));
  const Value stages[] = {raw, capped, biased, weights};
  const std::int64_t mode = c.integer("qk_matmul_output_mode", 0);
  if (mode < 0 || mode > 3) refuse("qk_matmul_output_mode {} is not supported", mode);
  const Value y = swap_heads(b, matmul(b, weights, cast(b, for_each_head(b, v, heads), raw.dtype())));
  return {cast(b, y, q.dtype()), cast(b, stages[mode], q.dtype())};
}

Items attention_op(Builder& b, const Call& c) {
  expect_rank(c[0], 3, 4, "Q");
  const bool packed = c[0].rank() == 3;
  const auto by_head = [&](std::size_t i, const char* heads) {
    return packed ? split_heads(b, c[i], c.positive(heads)) : swap_heads(b, c[i]);
  };
  const Value q = by_head(0, "q_num_heads");
  Value k = by_head(1, "kv_num_heads"), v = by_head(2, "kv_num_heads");
  Dim past = 0;
  if (c.optional(4)) {
    past = c[4].dim(2);
    k = swap_heads(b, concat(b, {c[4], swap_heads(b, k)}, 2));
    v = swap_heads(b, concat(b, {c[5], swap_heads(b, v)}, 2));
  }
  const double scale = c.has("scale") ? c.real("scale") : 1 / std::sqrt(static_cast<double>(q.dim(3).value()));
  const bool in_steps = c.wants(3), causal = c.flag("is_causal");
  const bool core_causal = causal && !in_steps && !c.optional(6) && past + q.dim(1) == k.dim(1);
  const Value offset = c.optional(6) ? sub(b, along_axis(b, c[6], 0, 4), dim_scalar(b, q.dim(1))) : dim_scalar(b, past);
  const Value bias = attention_bias(b, c, q.dim(1), k.dim(1), offset, causal && !core_causal);

  Value y, scores;
  if (in_steps) {
    std::tie(y, scores) = attention_in_steps(b, c, q, k, v, bias, scale);
  } else {
    std::vector<Value> operands{q, k, cast(b, v, q.dtype())};
    if (bias) operands.push_back(bias);
    y = b.add(op::Attention{scale, core_causal, static_cast<bool>(bias), std::max(c.real("softcap", 0), 0.0)},
              operands);
  }
  return {packed ? merge_heads(b, y) : swap_heads(b, y), swap_heads(b, k), swap_heads(b, v), scores};
}

/// Turns pairs of features by the angles in `cos` and `sin`, which are [B, S, pairs].
Value rotate(Builder& b, const Call& c, Value input, Value cos, Value sin) {
  expect_rank(input, 3, 4, "the input");
  expect_rank(cos, 3, "the cosines");
  const bool packed = input.rank() == 3;
  const Dim stated = c.integer("rotary_embedding_dim", 0);
  const Dim heads = !packed                          ? input.dim(1)
                    : c.integer("num_heads", 0) != 0 ? Dim(c.positive("num_heads"))
                                                     : floor_div(input.dim(2), cos.dim(2) * 2);
  const Value x = packed ? split_heads(b, input, heads) : input;
  const Dim pairs = equal_share(b, stated == 0 ? x.dim(3) : stated, 2, "the rotated size");
  const auto angles = [&](Value v) { return unsqueeze(b, narrow(b, v, 2, 0, pairs), {packed ? 2 : 1}); };
  return reshape(b, rotate_heads(b, x, angles(cos), angles(sin), c.flag("interleaved")), input.shape());
}

Value rotary_op(Builder& b, const Call& c) {
  const auto angles = [&](std::size_t i) { return c.optional(3) ? gather(b, c[i], c[3], 0) : c[i]; };
  return rotate(b, c, c[0], angles(1), angles(2));
}

/// Its position ids are its second input, and a single one is where the sequence starts.
Value microsoft_rotary_op(Builder& b, const Call& c) {
  if (c.real("scale", 1) != 1 || c.flag("is_packed_batching"))
    refuse_form("scale and is_packed_batching are not supported");
  const Value ids = c[1].rank() == 2 ? c[1] : add(b, unsqueeze(b, counting(b, c[0].dim(-2)), {0}), c.scalar(1));
  return rotate(b, c, c[0], gather(b, c[2], ids, 0), gather(b, c[3], ids, 0));
}

}  // namespace

Value rotate_heads(Builder& b, Value x, Value cos, Value sin, bool interleaved) {
  const Dim &pairs = cos.dim(-1), width = pairs * 2;
  b.require(width, Relation::kLessEqual, x.dim(3), "a head must have two features for each angle");
  const int axis = interleaved ? -1 : -2;
  const Value paired =
      replace_axes(b, narrow(b, x, 3, 0, width), 3, 4, interleaved ? Shape{pairs, 2} : Shape{2, pairs});
  const auto angles = [&](Value v) { return unsqueeze(b, widen(b, v), {axis}); };
  const Value turned = cast(b, rotate_pairs(b, widen(b, paired), angles(cos), angles(sin), axis), x.dtype());
  const Value y = replace_axes(b, turned, 3, 5, {width});
  return width == x.dim(3) ? y : concat(b, {y, narrow(b, x, 3, width, x.dim(3) - width)}, 3);
}

Value split_heads(Builder& b, Value x, const Dim& heads) {
  expect_rank(x, 3, "a tensor with packed heads");
  return reshape(b, x, {x.dim(0), x.dim(1), heads, equal_share(b, x.dim(2), heads, "the hidden size")});
}

Value merge_heads(Builder& b, Value x) { return reshape(b, x, {x.dim(0), x.dim(1), x.dim(2) * x.dim(3)}); }

Value swap_heads(Builder& b, Value x) {
  expect_rank(x, 4, "a tensor with separate heads");
  return transpose(b, x, {0, 2, 1, 3});
}

Rules attention_rules() {
  return {
      {"Attention", attention_op,
       "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision left_window_size "
       "right_window_size"},
      {"RotaryEmbedding", rotary_op, "interleaved num_heads rotary_embedding_dim"},
      {"com.microsoft.RotaryEmbedding", microsoft_rotary_op,
       "interleaved num_heads rotary_embedding_dim scale is_packed_batching"},
  };
}

}  // namespace kiln::onnx
