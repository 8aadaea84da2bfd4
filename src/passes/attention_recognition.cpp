// Finds MatMul(Softmax(... MatMul(q, k) ...), v), where the scores may be scaled, capped, masked and reshaped on the
// way.
#include <algorithm>
#include <cmath>
#include <optional>

#include "passes/axes.hpp"
#include "passes/match.hpp"
#include "passes/rules.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// Adding this to a score gives this, so it can stand for a Where that replaces the score.
constexpr double kAbsorbing = -1e30;
/// A Where that fills in this or less is a mask. Its fill is kept, since every real score might be lower still.
constexpr double kMasking = -1e4;

bool is_plain_matmul(Value value) { return value.as<op::MatMul>() && is_bare_product(value.node().op); }
Shape leading_axes(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

/// A Reshape of the leading axes alone, or a Cast to or from float32.
bool keeps_matrices(Value value) {
  if (!value.as<op::Reshape>() && !value.as<op::Cast>()) return false;
  const Value x = value.input(0);
  if (compute_type(x.dtype()) != DType::kFloat32 || size_of(x.dtype()) < 2) return false;
  return x.rank() >= 2 && value.rank() >= 2 && x.dim(-1) == value.dim(-1) && x.dim(-2) == value.dim(-2);
}

class AttentionMatch {
 public:
  AttentionMatch(Rewriter& rewriter, Value result) : rewriter_(rewriter), b_(rewriter.builder()), result_(result) {}

  bool find_softmax() {
    Value value = result_.input(0);
    for (; keeps_matrices(value) || hides_nan(value); value = value.input(value.as<op::Where>() ? 2 : 0)) {
      parts_.push_back(value);
    }
    parts_.push_back(softmax_ = value);
    const auto* softmax = value.as<op::Softmax>();
    return softmax && !softmax->log && softmax->axis == value.rank() - 1;
  }

  /// Why the rest is no attention, or nothing if it is.
  const char* find_scores() {
    if (!trace(softmax_.input(0), 10)) return "its scores are not a scaled and masked matrix product";
    for (const Value part : parts_) {
      const std::size_t readers = rewriter_.graph().users(part).size();
      if (rewriter_.graph().is_output(part) || readers != (part == nan_source_ ? 2U : 1U)) {
        return "its scores or weights are also used elsewhere";
      }
    }
    const auto masks = std::count_if(steps_.begin(), steps_.end(), [](const Step& step) { return step.mask; });
    double later_factor = 1;
    for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
      later_factor *= step->factor;
      if (!step->result.as<op::Where>() || step->fill * later_factor <= kAbsorbing) continue;
      if (masks > 1 || !(step->fill * later_factor <= kMasking)) return "a Where leaves masked scores some weight";
      finite_fill_ = step->fill * later_factor;
    }
    const Dim keys = result_.input(1).dim(result_.as<op::MatMul>()->transpose_b ? -1 : -2);
    if (scores_.dim(swapped_ ? -2 : -1) != keys ||
        leading_axes(result_.shape()) != leading_axes(result_.input(0).shape())) {
      return "its keys and values may differ in shape";
    }
    return nullptr;
  }

  Value build() {
    choose_batch_and_heads();
    b_.set_sources(softmax_.node().sources);
    op::Attention attention{.zero_hidden = static_cast<bool>(nan_source_)};
    if (finite_fill_) attention.selected_bias = *finite_fill_ / 2;
    Value q = unscaled(scores_.input(0), attention.scale, 4), k = unscaled(scores_.input(1), attention.scale, 4);
    Value v = rewriter_[result_.input(1)];
    if (!scores_.as<op::MatMul>()->transpose_b) k = merged_transpose(b_, k, swap_last_axes(k.rank()));
    if (result_.as<op::MatMul>()->transpose_b) v = merged_transpose(b_, v, swap_last_axes(v.rank()));
    if (swapped_) std::swap(q, k);
    std::vector<Value> operands = {in_heads(q, widest_), in_heads(k, widest_), in_heads(v, result_)};
    for (Value& operand : operands) operand = merged_transpose(b_, operand, {0, 2, 1, 3});
    for (const Step& step : steps_) {
      attention.scale *= step.factor;
      attention.selects = attention.selects || step.result.as<op::Where>();
      attention.softcap = is(step.result, UnaryFn::kTanh) ? 1 : attention.softcap * step.factor;
    }
    if (const Value bias = build_bias()) operands.push_back(bias);
    facts_.pin(rewriter_);
    for (const Value part : parts_) rewriter_.absorb(part.node());
    rewriter_.absorb(result_.node());
    const Value heads = b_.add(attention, operands);
    b_.set_sources({});
    return merged_reshape(b_, merged_transpose(b_, heads, {0, 2, 1, 3}), result_.shape());
  }

 private:
  /// One thing done to the scores: a factor, a Tanh, or a mask that is added or that selects.
  struct Step {
    Value result, mask = {};
    double factor = 1, fill = 0;
    bool fills_where_true = false;
  };

  /// Where(IsNan(p), 0, p), with which PyTorch zeroes rows that are wholly masked.
  bool hides_nan(Value value) {
    if (!value.as<op::Where>() || nan_source_ || !is(value.input(0), UnaryFn::kIsNan)) return false;
    const Value p = value.input(2);
    if (value.input(0).input(0) != p || p.type() != value.type() || !facts_.equals(value.input(1), 0)) return false;
    nan_source_ = p;
    return true;
  }

  /// Follows `value` back to the product of q and k, and lists the steps from there.
  bool trace(Value value, int depth) {
    if (depth == 0) return false;
    const auto follows = [&](Value earlier, const Step& step) {
      const std::size_t known_parts = parts_.size();
      if (!trace(earlier, depth - 1) || (step.mask && !keeps_rows(earlier, value)) ||
          (is(value, UnaryFn::kTanh) && !is_only_scaled())) {
        steps_.clear();
        parts_.resize(known_parts);
        return false;
      }
      steps_.push_back(step);
      parts_.push_back(value);
      return true;
    };
    const auto* transpose = value.as<op::Transpose>();
    const bool swaps = transpose && transpose->perm == swap_last_axes(value.rank());
    Value source = swaps ? value.input(0) : value;
    while (swaps && keeps_matrices(source)) source = source.input(0);
    if (is_plain_matmul(source) && source.dtype() == result_.dtype()) {
      scores_ = widest_ = source;
      swapped_ = swaps;
      for (; value != source; value = value.input(0)) parts_.push_back(value);
      parts_.push_back(source);
      return true;
    }
    if (keeps_matrices(value) || is(value, UnaryFn::kTanh)) return follows(value.input(0), {value});
    if (const auto scaled = facts_.scaled(value)) {
      return scaled->second > 0 && follows(scaled->first, {.result = value, .factor = scaled->second});
    }
    for (const auto& [scores, mask] : either_order(value, BinaryFn::kAdd)) {
      if (scores.rank() >= 2 && follows(scores, {value, mask})) return true;
    }
    for (std::size_t kept = 1; kept <= 2 && value.as<op::Where>(); ++kept) {
      const auto fill = facts_.number(value.input(3 - kept));
      if (fill && value.input(kept).rank() >= 2) {
        return follows(value.input(kept), {value, value.input(0), 1, *fill, kept == 2});
      }
    }
    return false;
  }

  bool is_only_scaled() const {
    return std::ranges::none_of(steps_, [](const Step& step) { return step.mask || is(step.result, UnaryFn::kTanh); });
  }

  /// Whether a mask left the queries alone. It may widen the leading axes, as one does whose batch has another name.
  /// The number of keys is settled later, by the product with v.
  bool keeps_rows(Value before, Value after) {
    if (before.rank() != after.rank() || before.dim(-2) != after.dim(-2)) return false;
    if (leading_axes(before.shape()) == leading_axes(after.shape())) return true;
    const bool had_mask = std::any_of(steps_.begin(), steps_.end(), [](const Step& step) { return step.mask; });
    if (had_mask || leading_axes(before.shape()) != leading_axes(widest_.shape())) return false;
    widest_ = after;
    return true;
  }

  /// Prefers the model's own split of the leading axes, under which q, k and v are views.
  void choose_batch_and_heads() {
    std::vector<Value> candidates = parts_;
    if (scores_.input(0).as<op::Reshape>()) candidates.push_back(scores_.input(0).input(0));
    const Shape own = leading_axes(widest_.shape());
    leading_ = {product(own), 1};
    if (own.size() > 2) leading_ = {product(std::span(own).first(own.size() - 1)), own.back()};
    for (const Value value : candidates) {
      if (value.rank() == 4 && value.dim(0) * value.dim(1) == product(own)) leading_ = leading_axes(value.shape());
    }
  }

  /// `x`, whose leading axes broadcast to those of `like`, as [batch, heads, rows, columns].
  Value in_heads(Value x, Value like) {
    const Shape own = padded_shape(x.shape(), like.rank());
    Shape full = leading_axes(like.shape());
    full.insert(full.end(), own.end() - 2, own.end());
    if (own != full) x = b_.add(op::Expand{full}, {x});
    return merged_reshape(b_, x, {leading_[0], leading_[1], full.end()[-2], full.back()});
  }

  /// The new value for `old`, less any factors, which go into `scale`.
  Value unscaled(Value old, double& scale, int depth) {
    for (auto scaled = facts_.scaled(old); scaled && scaled->second > 0; scaled = facts_.scaled(old)) {
      scale *= scaled->second;
      parts_.push_back(old);
      old = scaled->first;
    }
    if (depth == 0 || (!old.as<op::Transpose>() && !old.as<op::Reshape>())) return rewriter_[old];
    const Value inner = unscaled(old.input(0), scale, depth - 1);
    return inner == rewriter_[old.input(0)] ? rewriter_[old] : b_.add(old.node().op, {inner});
  }

  /// What the steps make of scores of zero.
  Value build_bias() {
    const auto wide = [&](Value v) { return cast(b_, v, DType::kFloat32); };
    const auto number = [&](double value) { return scalar(b_, DType::kFloat32, value); };
    Value bias;
    for (const Step& step : steps_) {
      if (bias && step.factor != 1) bias = mul(b_, wide(bias), step.factor);
      if (!step.mask) continue;
      Value mask = rewriter_[step.mask];
      if (mask.rank() > 2 && leading_axes(step.result.shape()) != leading_) {
        const Shape own = leading_axes(mask.shape());
        mask = product(own) == 1 ? reshape(b_, mask, {mask.dim(-2), mask.dim(-1)}) : in_heads(mask, step.result);
      }
      if (step.result.as<op::Where>()) {
        const Value kept = bias ? wide(bias) : number(0), fill = number(step.fill);
        bias = step.fills_where_true ? where(b_, mask, fill, kept) : where(b_, mask, kept, fill);
      } else {
        bias = bias ? add(b_, wide(bias), wide(mask)) : mask;
      }
    }
    return bias;
  }

  Rewriter& rewriter_;
  Builder& b_;
  Facts facts_;
  Value result_, softmax_, scores_, nan_source_;
  Value widest_;          ///< The scores, with the leading axes to which the masks broadcast them.
  bool swapped_ = false;  ///< The product is k q^T, and transposed afterwards.
  /// What the only mask leaves of a score, where that is too high to absorb one.
  std::optional<double> finite_fill_;
  std::vector<Value> parts_;
  std::vector<Step> steps_;
  Shape leading_;
};

}  // namespace

Graph recognize_attention(const Graph& graph, const PassContext& context) {
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    if (!node.op.is<op::MatMul>() || !is_bare_product(node.op)) return {};
    if (compute_type(node.output().dtype()) != DType::kFloat32) return {};
    AttentionMatch match(rewriter, node.output());
    if (!match.find_softmax()) return {};
    if (const char* reason = match.find_scores()) {
      context.reporter.debug(format("{} is not fused as attention: {}", node.describe(), reason));
      return {};
    }
    return {match.build()};
  });
}

}  // namespace kiln
