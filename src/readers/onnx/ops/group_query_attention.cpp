// ONNX Runtime's GroupQueryAttention, which is a decoder's whole attention: rotary embedding, cache and causal mask.
#include <algorithm>
#include <cmath>

#include "ir/requirement.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

enum GroupQueryInput {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLastPositions,
  kTotalLength,
  kCosines,
  kSines,
  kPositionIds,
  kScoreBias,
  kHeadSinks,
  kKeyScale,
  kValueScale,
  kQueryNorm,
  kKeyNorm,
  kQueryLengths
};

/// Where the tokens of each sequence lie in the cache.
struct CacheLayout {
  Dim length;
  Value query_positions;  ///< int64 [B, S]
  Value key_positions;    ///< int64 [1 or B, length]
  Value is_token;         ///< bool [B, length]
  /// Whether the new tokens follow the whole past.
  bool appends = false;
};

Value behind_casts(Value value) {
  while (value.as<op::Cast>() || value.as<op::Reshape>()) value = value.input(0);
  return value;
}

/// The mask, if `last_positions` is its sum less one.
Value summed_mask(Builder& b, Value last_positions) {
  const Value difference = behind_casts(last_positions);
  const auto* binary = difference.as<op::Binary>();
  if (!binary || binary->fn != BinaryFn::kSub || b.known_dims(difference.input(1)) != Shape{1}) return {};
  const Value sum = behind_casts(difference.input(0));
  const auto* reduce = sum.as<op::Reduce>();
  const bool sums_rows = reduce && reduce->fn == ReduceFn::kSum && reduce->axes == Ints{1} && sum.rank() == 2;
  return sums_rows ? sum.input(0) : Value();
}

constexpr std::string_view kAppendingRemedy =
    "To lay the cache out as ONNX Runtime does, build with `disable_passes` set to cache_appending";

/// Appending serves a state without a copy. It suits a cache that may grow, and whose lengths follow from a mask.
bool can_append(Builder& b, const Call& c) {
  const bool has_fixed_room = c.optional(kPastKey) && c[kPastKey].dim(2).is_constant() && c[kPastKey].dim(2) != 0;
  return summed_mask(b, c[kLastPositions]) && !has_fixed_room && c.scope().import().context.appends_to_caches;
}

Value last_positions(Builder& b, const Call& c, Value q) {
  return reshape(b, cast(b, c[kLastPositions], DType::kInt64), {q.dim(0), 1});
}

/// int64 [B, 1]
Value row_sums(Builder& b, Value x) { return reduce(b, ReduceFn::kSum, cast(b, x, DType::kInt64), {1}, true); }

/// The new tokens follow the whole past. What would give another answer than the layout below is refused.
///
/// To ONNX Runtime, zeros anywhere in a mask mean room at the end. So `generate` marks the padding that it puts before
/// a text with -1 instead. Those places are in the cache, but are hidden, and positions count from the first token.
CacheLayout appending_layout(Builder& b, const Call& c, Value q, const Dim& past) {
  Value mask = summed_mask(b, c[kLastPositions]);
  if (mask.as<op::Cast>() && is_integer(mask.input(0).dtype()) && is_integer(mask.dtype())) mask = mask.input(0);
  const Dim length = past + q.dim(1);
  b.require(mask.dim(0), Relation::kEqual, q.dim(0), "the mask must have a row for each sequence");
  b.require(mask.dim(1), Relation::kEqual, length,
            format("the mask must span the past and the new tokens, and the past must hold no spare room. {}",
                   kAppendingRemedy));
  const Value marks = cast(b, mask, DType::kInt64);
  const Value filled = row_sums(b, unary(b, UnaryFn::kAbs, marks));
  const Value is_full = reduce(b, ReduceFn::kMin, equal_to(b, filled, dim_scalar(b, length)), {0, 1}, false);
  const Value padding =
      required(b, row_sums(b, less_than(b, marks, 0.0)),
               binary(b, BinaryFn::kOr, is_full, equal_to(b, dim_scalar(b, past), 0.0)),
               format("GroupQueryAttention appends to its cache, so with a past its mask must be all ones. {}",
                      kAppendingRemedy));
  const Value places = reshape(b, counting(b, length, 0, 1), {1, length});
  const Value is_token =
      binary(b, BinaryFn::kAnd, binary(b, BinaryFn::kLessEqual, padding, places), less_than(b, places, filled));
  const Value first = sub(b, dim_scalar(b, past), padding);
  return {length, maximum(b, add(b, first, counting(b, q.dim(1), 1, 2)), 0.0), sub(b, places, padding), is_token, true};
}

/// Each sequence's tokens lie together at the start of its row.
CacheLayout layout_by_lengths(Builder& b, const Call& c, Value q, const Dim& past) {
  if (c.flag("sliding_window_cache")) refuse_form("sliding_window_cache needs a cache that is appended to");
  const Dim length = max(c.dim(kTotalLength, 1), past);
  const Value last = last_positions(b, c, q);
  const Value first = maximum(b, sub(b, last, dim_scalar(b, q.dim(1) - 1)), 0.0);
  const Value places = reshape(b, counting(b, length, 0, 1), {1, length});
  return {length, add(b, first, counting(b, q.dim(1), 1, 2)), places, binary(b, BinaryFn::kLessEqual, places, last)};
}

/// [B, Hk, length, D], from `fresh` as [B, S, Hk, D].
Value updated_cache(Builder& b, const CacheLayout& layout, Value past, Value fresh) {
  fresh = swap_heads(b, fresh);
  Shape shape = fresh.shape();
  shape[2] = past ? past.dim(2) : 0;
  if (past) b.require(past.dim(3), Relation::kEqual, shape[3], "the past must have the size of a head");
  past = past ? reshape(b, past, shape) : full(b, fresh.dtype(), shape, 0);
  if (layout.appends) return concat(b, {past, fresh}, 2);
  const Value room =
      pad_constant(b, past, Shape(4, 0), {0, 0, layout.length - shape[2], 0}, scalar(b, past.dtype(), 0));
  const Value places = expand(b, unsqueeze(b, layout.query_positions, {1, 3}), fresh.shape());
  // Spare room may hold anything, and a weight of zero would not hide a NaN.
  return keep_where(b, unsqueeze(b, layout.is_token, {1, 3}), b.add(op::ScatterElements{2}, {room, places, fresh}), 0);
}

/// (q, k, v), each [B, S, heads, D].
Values projected_heads(Builder& b, const Call& c) {
  const Dim heads = c.positive("num_heads"), key_heads = c.positive("kv_num_heads");
  if (c.optional(kKey)) {
    return {split_heads(b, c[kQuery], heads), split_heads(b, c[kKey], key_heads), split_heads(b, c[kValue], key_heads)};
  }
  return split(b, split_heads(b, c[kQuery], heads + key_heads * 2), 2, {heads, key_heads, key_heads});
}

Value positioned(Builder& b, const Call& c, const CacheLayout& layout, Value x) {
  if (!c.flag("do_rotary")) return x;
  Value positions = layout.query_positions;
  if (const Value ids = c.optional(kPositionIds)) {
    // In a first prompt, only the first id counts.
    expect_rank(ids, 2, "position_ids");
    const Value counted = add(b, narrow(b, flatten(b, ids, 0), 1, 0, 1), layout.query_positions);
    positions = where(b, equal_to(b, dim_scalar(b, c.dim(kTotalLength, 1) - x.dim(1)), 0.0), counted, ids);
  }
  const auto angles = [&](Value table) { return unsqueeze(b, gather(b, table, positions, 0), {2}); };
  return rotate_heads(b, x, angles(c[kCosines]), angles(c[kSines]), c.flag("rotary_interleaved"));
}

/// What is added to [B, H, S, length] scores, but for the causal mask of a cache that is appended to.
Value score_bias(Builder& b, const Call& c, const CacheLayout& layout) {
  const Value query = unsqueeze(b, layout.query_positions, {1, 3}), key = unsqueeze(b, layout.key_positions, {1, 2});
  Value visible = unsqueeze(b, layout.is_token, {1, 2});
  const auto restrict_to = [&](Value shown) { visible = binary(b, BinaryFn::kAnd, visible, shown); };
  if (c.flag("causal", true) && !layout.appends) restrict_to(binary(b, BinaryFn::kLessEqual, key, query));
  if (const std::int64_t window = c.integer("local_window_size", -1); window >= 0) {
    restrict_to(less_than(b, sub(b, query, key), dim_scalar(b, window)));
  }
  const Value zero = scalar(b, DType::kFloat32, 0);
  Value given = c.optional(kScoreBias);
  if (given) {
    expect_rank(given, 4, "attention_bias");
    given = pad_constant(b, widen(b, given), Shape(4, 0), {0, 0, 0, layout.length - given.dim(3)}, zero);
  }
  return keep_where(b, visible, given ? given : zero, -kInfinity);
}

/// A sink is a further score in each head's softmax, and so a first key whose key and value are zero.
void add_sinks(Builder& b, Value sinks, Values& operands) {
  const Value q = operands[0], bias = operands[3];
  const Shape rows = {q.dim(0), q.dim(2), q.dim(1)};
  const Value first = expand(b, along_axis(b, sinks, 1, 4), joined(rows, {1}));
  operands[3] = concat(b, {first, expand(b, bias, joined(rows, {bias.dim(3)}))}, 3);
  for (const int i : {1, 2})
    operands[i] = pad_constant(b, operands[i], {0, 1, 0, 0}, Shape(4, 0), scalar(b, q.dtype(), 0));
}

Items group_query_attention_op(Builder& b, const Call& c) {
  if (c.text("k_quant_type", "NONE") != "NONE" || c.text("v_quant_type", "NONE") != "NONE") {
    refuse_form("a quantised cache is not supported");
  }
  if (c.integer("qk_output", 0) != 0) refuse_form("qk_output is not supported");
  c.refuse_input(kQueryLengths, "query_seqlens");
  Values qkv = projected_heads(b, c);
  b.require(qkv[1].dim(1), Relation::kEqual, qkv[0].dim(1), "there must be a new key for each query");
  const Dim past = c.optional(kPastKey) ? c[kPastKey].dim(2) : 0;
  const CacheLayout layout = (can_append(b, c) ? appending_layout : layout_by_lengths)(b, c, qkv[0], past);
  for (const int i : {0, 1}) {
    if (const Value scale = c.optional(kQueryNorm + i)) {
      const double epsilon = c.real(i == 0 ? "q_norm_epsilon" : "k_norm_epsilon", c.real("qk_norm_epsilon", 1e-6));
      qkv[i] = b.add(op::Norm{{3}, epsilon, true}, {qkv[i], scale});
    }
    qkv[i] = positioned(b, c, layout, qkv[i]);
  }
  const Value keys = updated_cache(b, layout, c.optional(kPastKey), qkv[1]);
  const Value values = updated_cache(b, layout, c.optional(kPastValue), qkv[2]);

  Values operands = {qkv[0], swap_heads(b, keys), swap_heads(b, values), score_bias(b, c, layout)};
  if (c.optional(kHeadSinks)) {
    add_sinks(b, widen(b, c[kHeadSinks]), operands);
  } else if (c.integer("smooth_softmax", 0) == 1) {
    add_sinks(b, full(b, DType::kFloat32, {1}, 0), operands);
  }
  const double stated = c.real("scale", 0);
  const op::Attention attention{
      .scale = stated != 0 ? stated : 1 / std::sqrt(static_cast<double>(qkv[0].dim(3).value())),
      .causal = c.flag("causal", true) && layout.appends,
      .zero_hidden = true,
      .softcap = c.real("softcap", 0)};
  return {merge_heads(b, b.add(attention, operands)), keys, values};
}

}  // namespace

Rules group_query_attention_rules() {
  return {{"com.microsoft.GroupQueryAttention", group_query_attention_op,
           "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads "
           "q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax "
           "softcap v_quant_type"}};
}

}  // namespace kiln::onnx
