// Attention as a recurrence over a state matrix for each head.
#include <cmath>

#include "readers/onnx/ops/common.hpp"
#include "readers/subgraphs.hpp"

namespace kiln::onnx {
namespace {

/// [B, T, H, D] with each head repeated in place, until there are `heads`.
Value repeat_heads(Builder& b, Value x, const Dim& heads) {
  const Dim copies = equal_share(b, heads, x.dim(2), "the number of value heads");
  return reshape(b, expand(b, unsqueeze(b, x, {3}), {copies, 1}), {x.dim(0), x.dim(1), heads, x.dim(3)});
}

Items linear_attention_op(Builder& b, const Call& c) {
  const int rule = c.choice("update_rule", {"gated_delta", "gated", "delta", "linear"});
  const bool gated = rule <= 1, delta = rule == 0 || rule == 2, repeats = c.integer("v_num_heads", 0) != 0;
  if (!gated) c.refuse_input(4, "decay, under this update rule");
  if (!delta) c.refuse_input(5, "beta, under this update rule");
  const auto wide = [&](std::size_t i) { return cast(b, c[i], DType::kFloat32); };
  const Dim heads = c.positive(repeats ? "v_num_heads" : "kv_num_heads");
  Value q = split_heads(b, wide(0), c.positive("q_num_heads"));
  if (repeats) q = repeat_heads(b, q, heads);
  const Value k = repeat_heads(b, split_heads(b, wide(1), c.positive("kv_num_heads")), heads);
  const Value v = split_heads(b, wide(2), heads);
  const Dim batch = q.dim(0), length = q.dim(1), width = q.dim(3);
  const Dim readers = equal_share(b, q.dim(2), heads, "the number of query heads");
  const double stated = c.real("scale", 0);

  // Each is [B, T, H, rows, columns].
  const Values tokens{reshape(b, q, {batch, length, heads, readers, width}), unsqueeze(b, k, {3}), unsqueeze(b, v, {3}),
                      gated ? unsqueeze(b, unary(b, UnaryFn::kExp, split_heads(b, wide(4), heads)), {4}) : Value(),
                      delta ? unsqueeze(b, wide(5), {3, 4}) : Value()};
  const Value first = c.optional(3) ? wide(3) : full(b, DType::kFloat32, {batch, heads, width, v.dim(3)}, 0);
  const Values results = build_counted_loop(b, length, {first}, tokens, [&](Builder& inner, const Iteration& step) {
    const auto now = [&](std::size_t i) { return gather(inner, step.shared[i], step.index, 1); };
    Value state = gated ? mul(inner, step.carried[0], now(3)) : step.carried[0];
    const Value update = delta ? mul(inner, now(4), sub(inner, now(2), matmul(inner, now(1), state))) : now(2);
    state = add(inner, state, mul(inner, move_axis(inner, now(1), 3, 2), update));
    Values next{state, matmul(inner, now(0), state)};
    if (c.wants(2)) next.push_back(state);
    return next;
  });
  const double scale = stated != 0 ? stated : 1 / std::sqrt(static_cast<double>(width.value()));
  const Value y = reshape(b, move_axis(b, mul(b, results[1], scale), 0, 1), {batch, length, q.dim(2) * v.dim(3)});
  const DType state_type = (c.optional(3) ? c[3] : c[0]).dtype();
  return {cast(b, y, c[0].dtype()), cast(b, results[0], state_type),
          c.wants(2) ? cast(b, move_axis(b, results[2], 0, 1), state_type) : Value()};
}

}  // namespace

Rules linear_attention_rules() {
  return {
      {"LinearAttention", linear_attention_op, "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads"}};
}

}  // namespace kiln::onnx
